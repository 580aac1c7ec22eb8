#include "backends/tile/amd/instances.hpp"
#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_AMD_WIDE(REGARD_TILE_KERNEL, float16)
REGARD_AMD_WIDE(REGARD_TILE_KERNEL, bfloat16)

}  // namespace regard::tile
