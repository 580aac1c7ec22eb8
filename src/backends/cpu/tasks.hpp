// What the schedulers, compiled once, hand to the kernels, compiled for each instruction set.
#pragma once

#include "arch/simd/prefetcher.hpp"
#include "backends/cpu/entry.hpp"
#include "backends/cpu/exact_sums.hpp"
#include "backends/cpu/panels.hpp"

namespace regard::cpu {

using simd::Prefetcher;

// The blocks of keys that a task visits, in rising order. Its queries see no key outside them.
struct Blocks {
  const Interval* keys = nullptr;
  int32_t count = 0;

  // Empty after the last.
  REGARD_INLINE Interval operator[](int32_t n) const { return n < count ? keys[n] : Interval{}; }
};

// A query's softmax over some of its keys: dim_v weighted sums of values, then their `RowStats`.
REGARD_INLINE constexpr int partial_floats(const Problem& problem) { return pitch_for(problem.dim_v + 2); }

struct ForwardTask {
  const Entry* entry = nullptr;
  Interval kv_heads;
  Panels panels;  // of each of those heads
  Interval keys;
  Blocks blocks;              // of those keys
  float* partials = nullptr;  // [heads][queries], where other tasks have the other keys
};

// Joins the partials that the tasks over one entry's keys have left, one after the other.
struct MergeTask {
  const Entry* entry = nullptr;
  int32_t head = 0;
  float* partials = nullptr;
  int32_t parts = 0;
};

// One key-value head of one entry, and the float32 sums of its gradients. Those not wanted are null.
struct HeadSums {
  const Entry* entry = nullptr;
  int32_t kv_head = 0;
  float* dq = nullptr;  // [panels][rows of a panel]
  float* dk = nullptr;  // [keys]
  float* dv = nullptr;  // [keys]
};

// The float32 sums of a part of dbias, from `first_head`, `first_query` and `first_key` on.
struct BiasSums {
  float* data = nullptr;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int32_t first_head = 0, first_query = 0, first_key = 0;

  REGARD_INLINE float* at(int32_t head, int32_t i, int32_t j) const {
    return data + (head - first_head) * head_stride + (i - first_query) * row_stride + (j - first_key);
  }
};

struct BackwardTask {
  HeadSums sums;
  Panels panels;
  Interval keys;
  Blocks blocks;  // of those keys
  BiasSums dbias;
  ExactSums* drelative_bias = nullptr;  // these two are null where they are not wanted
  ExactSums* dscore_floats = nullptr;
  const float* deltas = nullptr;  // by `Entry::row_number`

  // Whether it needs dx, the gradient of the scores, and ds, that of the dot products.
  REGARD_INLINE bool needs_dx() const {
    return needs_ds() || dbias.data != nullptr || drelative_bias != nullptr;
  }
  REGARD_INLINE bool needs_ds() const {
    return sums.dq != nullptr || sums.dk != nullptr || dscore_floats != nullptr;
  }
};

}  // namespace regard::cpu
