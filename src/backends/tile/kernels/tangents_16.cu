#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_TILE_TANGENTS_16(REGARD_TILE_KERNEL, float16)
REGARD_TILE_TANGENTS_16(REGARD_TILE_KERNEL, bfloat16)

}  // namespace regard::tile
