#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_TILE_TANGENTS_32(REGARD_TILE_KERNEL, float32)

}  // namespace regard::tile
