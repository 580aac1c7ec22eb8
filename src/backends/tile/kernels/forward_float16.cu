#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_TILE_FORWARD_16(REGARD_TILE_KERNEL, float16)

}  // namespace regard::tile
