#include "backends/tile/amd/instances.hpp"
#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_AMD_NARROW(REGARD_TILE_KERNEL, float16)

}  // namespace regard::tile
