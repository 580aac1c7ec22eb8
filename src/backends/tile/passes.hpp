// The launches of a call, in order.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/tile/selection.hpp"

namespace regard::tile {

void launch_kernels(const gpu::Context& context, const Selection& selection);

}  // namespace regard::tile
