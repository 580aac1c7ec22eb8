// The small kernels that run before and after attention.
#pragma once

#include "arch/cuda/sm90/launch.hpp"
#include "backends/hopper/params.hpp"
#include "base/workspace.hpp"

namespace regard::hopper {

// Queues the kernel that makes the work list. If the rules allow split-KV, this also fills in `parts`.
WorkList make_work_list(const WorkRules& rules, gpu::Parts& parts, Workspace& workspace,
                        arch::Launcher& launcher);

// Scales the fused backward's float32 sums and rounds them into dq. They lie in tiles of `tile_rows` queries,
// of which each warpgroup added a piece `piece_columns` wide.
void finish_dq(const Problem& problem, const DqSums& sums, int tile_rows, int piece_columns, const View& dq,
               arch::Launcher& launcher);

// Sums the `parts` partial gradients of each key-value head, in a fixed order, into dk or dv.
void finish_parts(const Problem& problem, const View& partial, int32_t parts, int32_t dim,
                  const View& gradient, arch::Launcher& launcher);

// Rounds the sums into dbias. Mode `store` has no sums: there this runs before the dq kernel and writes
// zeros, for the tiles that the dq kernel skips.
void finish_dbias(const BiasGradient& sums, const Gradients& gradients, arch::Launcher& launcher);

}  // namespace regard::hopper
