// The kernels of one instruction set. Each call runs on the thread that makes it.
#pragma once

#include "backends/backend.hpp"
#include "backends/cpu/tasks.hpp"

namespace regard::cpu {

struct Kernels {
  int operand_bytes;  // of a packed element of q, k or v
  int task_bytes;     // what a task may keep in the caches, beside its block of keys
  void (*forward)(const Call& call, const ForwardTask& task, Prefetcher& ahead);
  void (*merge)(const Call& call, const MergeTask& task);
  // delta = dot(dout, out) - dlse, for each row of the panel, by `Entry::row_number`. For the second
  // pass it is `second_sink_delta`.
  void (*compute_deltas)(const Call& call, const Entry& entry, const Panel& panel, float* deltas);
  void (*backward)(const Call& call, const BackwardTask& task, Prefetcher& ahead);
  // Rounds `factor * sums` into the row at `offset`. The sums have room up to a whole vector.
  void (*write_row)(const View& view, int64_t offset, const float* sums, int columns, float factor);
};

// Each exists only in a build for its architecture.
extern const Kernels baseline_kernels, neon_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;

}  // namespace regard::cpu
