#include "backends/tile/kernels/define.hpp"

namespace regard::tile {

REGARD_TILE_INTERPRETED(REGARD_TILE_KERNEL)

}  // namespace regard::tile
