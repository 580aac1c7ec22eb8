#include "backends/tile/amd/instances.hpp"
#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_AMD_FLOAT32(REGARD_TILE_KERNEL, float32)

}  // namespace regard::tile
