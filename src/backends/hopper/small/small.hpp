// The small kernels that run before and after attention.
#pragma once

#include <span>

#include "arch/cuda/sm90/stream.hpp"
#include "backends/hopper/params.hpp"
#include "base/workspace.hpp"

namespace regard::hopper {

using sm90::Stream;

// Longest first, roughly.
const RankedSequence* rank_sequences(const Side& side, int32_t batch, int32_t rows, Workspace& workspace,
                                     Stream stream);

PackedMask pack_mask(const Problem& problem, bool owns_queries, Workspace& workspace, Stream stream);

const SegmentBlock* sum_up_segments(const SegmentToken* tokens, const Side& side, int32_t batch,
                                    Workspace& workspace, Stream stream);

// Of the workspace, in multiples of 16 bytes.
void zero(std::span<std::byte> memory, Stream stream);

// rowsum(dout * out) - dlse. Saves a launch by also zeroing some workspace.
void compute_delta(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                   const View& delta, std::span<std::byte> to_zero, Stream stream);

// Scales and rounds the sums of a fused kernel that has tiles of `tile_rows` queries, in pieces
// `piece_columns` wide.
void finish_dq(const Problem& problem, const DqSums& sums, int tile_rows, int piece_columns, const View& dq,
               Stream stream);

// Sums each key-value head's `parts`.
void finish_parts(const Problem& problem, const View& partial, int32_t parts, int32_t dim,
                  const View& gradient, Stream stream);

// Rounds the sums. In mode `store` there are none, and it writes zeros.
void finish_dbias(const BiasGradient& sums, const Gradients& gradients, Stream stream);

}  // namespace regard::hopper
