// What every GPU back end does around its own kernels.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/copies.hpp"
#include "backends/gpu/platform.hpp"

namespace regard::gpu {

// Queues a back end's kernels. They need write only the rows that are some sequence's tokens, and must stay
// inside the tensors whatever the lengths, page numbers and segments hold.
using Kernels = std::function<void(const Context&)>;

// The plan makes the copies, repairs the offsets and resolves the segments; runs the kernels; and then writes
// the padding, gives NaN to each sequence that has a bad index value, and reports that value.
Plan make_plan(const Platform& platform, const Call& call, std::string kernel_name, Copies copies,
               Kernels kernels);

}  // namespace regard::gpu
