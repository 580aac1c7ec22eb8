// Split-KV: several blocks each attend to a *part* of a sequence's keys, and a last kernel merges the parts.
//
// A *row* is one query under one query head. A part's results, not yet normalised, lie in *buffers*. Each
// holds a fixed number of queries, with the rows of a key-value head numbered query by query.
#pragma once

#include "backends/gpu/divisor.hpp"
#include "semantics/problem.hpp"

namespace regard::gpu {

// So that the chunks of a buffer can be counted in int32.
inline constexpr int32_t most_merged_heads = 1 << 19;

// An order to the merge kernel: merge the parts of one buffer's queries. Several joins may share that work.
struct alignas(16) Join {
  int32_t first_buffer = 0;
  int32_t buffer_stride = 1;  // from one part to the next
  int32_t parts = 0;          // below 2: nothing to do
  int32_t batch = 0;
  int32_t first_row = 0;  // in q and out
  int32_t queries = 0;
  int32_t workers = 1;  // how many joins share this merge
  int32_t worker = 0;
};

// A row's query head, and its query, counted from the buffer's first.
struct Row {
  int32_t head = 0;
  int32_t query = 0;
};

struct Parts {
  int32_t kv_heads = 0;
  Divisor group;
  Divisor rows;            // of a buffer, under one key-value head
  Divisor chunks_per_row;  // of out
  Divisor blocks_per_join;

  RowStats* stats = nullptr;  // [buffer][kv_head][row]
  float* outs = nullptr;      // [buffer][kv_head][row][dim_v]
  Join* joins = nullptr;      // null if nothing is split
  int32_t most_joins = 0;
  const int32_t* join_count = nullptr;  // where only the device knows how many are written
  // Counts the waves of finish_kernel.hpp whose checks have passed. Where it is given, the attention kernel
  // must set it to 0, and the merge can then run in that last kernel. A check that is counted before the
  // reset is lost, which only makes the merge check again.
  uint64_t* checks_passed = nullptr;

  REGARD_INLINE Row row_of(int32_t kv_head, int32_t row) const {
    return {kv_head * group.value() + row % group, row / group};
  }

  // The index in `stats`.
  REGARD_INLINE int64_t index(int64_t buffer, int32_t kv_head, int32_t row) const {
    return (buffer * kv_heads + kv_head) * rows.value() + row;
  }
};

struct MergeParams {
  Parts parts;
  View sinks;
  Outputs outputs;
  int64_t blocks = 0;
};

}  // namespace regard::gpu
