// Queues all the kernels of a forward or a backward call, in order.
#pragma once

#include "backends/hopper/choice.hpp"
#include "backends/hopper/launch.hpp"

namespace regard::hopper {

void launch_forward(const gpu::Context& context, const Choice& choice);
void launch_backward(const gpu::Context& context, const Choice& choice);

}  // namespace regard::hopper
