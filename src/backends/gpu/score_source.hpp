// The two ways in which a call's score function reaches a kernel.
#pragma once

#include "backends/gpu/context.hpp"

namespace regard::gpu {

// The start of an `arch::KernelSource`: it defines `gpu::CompiledFunction`, for `CompiledNodes`. It is made
// of the nodes' numbers alone, so nothing of the caller's text is in it.
std::string source_of(const ScoreFunction& function);

// For `ListedNodes`: queues a copy of the nodes to the workspace.
const ScoreNode* upload_nodes(const Context& context);

}  // namespace regard::gpu
