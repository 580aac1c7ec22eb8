// What every GPU back end does around its own kernels. A run queues these, each only if the call needs it:
//   1. copies of the inputs that the kernels cannot read in place (copies.hpp)
//   2. kernels that repair the offsets and resolve the segment ids (sequences.hpp)
//   3. the back end's own kernels
//   4. a last kernel that writes the padding and checks the index values (finish_kernel.hpp)
//
// The host never reads an index tensor, unless REGARD_CHECK is set. So a bad value is found only by step 4,
// which fills its sequence's results with NaN and leaves an error for a later call to raise.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/gpu/copies.hpp"
#include "backends/gpu/platform.hpp"

namespace regard::gpu {

// Queues a back end's kernels. They need write only the rows that are some sequence's tokens, and must stay
// inside the tensors whatever the lengths, page numbers and segments hold.
using Kernels = std::function<void(const Context&)>;

// Measures the workspace by a dry run of those steps, and returns a plan that queues them.
Plan make_plan(const Platform& platform, const Call& call, std::string kernel_name, Copies copies,
               Kernels kernels);

}  // namespace regard::gpu
