// The small kernels that run before and after attention.
#pragma once

#include "arch/cuda/sm90/launch.hpp"
#include "backends/hopper/params.hpp"
#include "base/workspace.hpp"

namespace regard::hopper {

// It fills in `parts` where the rules allow keys to be split.
WorkList make_work_list(const WorkRules& rules, gpu::Parts& parts, Workspace& workspace,
                        arch::Launcher& launcher);

// Scales and rounds the sums of a fused kernel that has tiles of `tile_rows` queries, in pieces
// `piece_columns` wide.
void finish_dq(const Problem& problem, const DqSums& sums, int tile_rows, int piece_columns, const View& dq,
               arch::Launcher& launcher);

// Sums each key-value head's `parts`.
void finish_parts(const Problem& problem, const View& partial, int32_t parts, int32_t dim,
                  const View& gradient, arch::Launcher& launcher);

// Rounds the sums. In mode `store` there are none, and it writes zeros.
void finish_dbias(const BiasGradient& sums, const Gradients& gradients, arch::Launcher& launcher);

}  // namespace regard::hopper
