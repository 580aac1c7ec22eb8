// All the launches of a call, in order. With launchers that start nothing, these measure the workspace.
#pragma once

#include "arch/launcher.hpp"
#include "backends/hopper/choice.hpp"
#include "backends/hopper/launch.hpp"

namespace regard::hopper {

// `shared` is for the kernels that all GPU back ends share.
void run_forward(const Context& context, const Choice& choice, arch::Launcher& shared);
void run_backward(const Context& context, const Choice& choice, arch::Launcher& shared);

}  // namespace regard::hopper
