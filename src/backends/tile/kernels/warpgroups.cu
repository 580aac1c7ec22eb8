#include "backends/tile/kernels/define.hpp"
#include "backends/tile/warpgroup_block.cuh"

namespace regard::tile {

REGARD_TILE_WARPGROUPS(REGARD_TILE_KERNEL, float16)
REGARD_TILE_WARPGROUPS(REGARD_TILE_KERNEL, bfloat16)

}  // namespace regard::tile
