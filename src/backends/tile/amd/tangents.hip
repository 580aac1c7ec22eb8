#include "backends/tile/amd/instances.hpp"
#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_AMD_TANGENTS(REGARD_TILE_KERNEL)

}  // namespace regard::tile
