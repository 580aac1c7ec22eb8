// What the schedulers, compiled once, hand to the kernels, compiled for each instruction set.
#pragma once

#include "arch/simd/prefetcher.hpp"
#include "semantics/segments.hpp"

namespace regard::cpu {

using simd::Prefetcher;

// A tile of scores is a panel of queries by a block of keys. These sizes fix the order of every sum.
inline constexpr int max_panel_rows = 64;
inline constexpr int max_block_keys = 256;
inline constexpr int prefill_block_keys = 192;
inline constexpr int backward_block_keys = 128;
inline constexpr int backward_panel_rows = 64;
inline constexpr int max_decode_rows = 24;  // one panel

// Shorter panels waste less along the edges of a band.
REGARD_INLINE int forward_panel_rows(const Problem& problem) { return problem.band.bounded() ? 24 : 48; }

inline constexpr int line_floats = 16;  // a cache line, and the widest vector

// Room for a row of floats in whole cache lines, at a distance that spreads a column over the cache's sets.
REGARD_INLINE constexpr int pitch_for(int columns) {
  const int pitch = round_up(columns, line_floats);
  return pitch % 128 == 0 ? pitch + line_floats : pitch;
}

// Part `number` of `whole`, where parts of this size count from 0.
REGARD_INLINE constexpr Interval part_of(Interval whole, int32_t size, int32_t number) {
  const int64_t begin = int64_t{number} * size;
  return {static_cast<int32_t>(clamped<int64_t>(begin, whole.begin, whole.end)),
          static_cast<int32_t>(clamped<int64_t>(begin + size, whole.begin, whole.end))};
}

// The smallest interval that holds both.
REGARD_INLINE constexpr Interval hull(Interval a, Interval b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

// One batch entry.
struct Entry {
  int32_t batch = 0;
  Sequence sequence;
  int64_t queries_before = 0;  // in all earlier entries
  // With segments. The keys' arrays have room for a vector beyond their end.
  const SegmentToken* query_tokens = nullptr;
  const int32_t* key_segments = nullptr;
  const int32_t* key_positions = nullptr;

  REGARD_INLINE int32_t queries() const { return sequence.queries.length; }
  REGARD_INLINE int32_t keys() const { return sequence.keys.length; }

  // Whether so few rows share a key that it is read in place, not packed.
  REGARD_INLINE bool decodes(const Problem& problem) const {
    return int64_t{queries()} * problem.group <= max_decode_rows;
  }

  // Without segments, a sequence is one segment.
  REGARD_INLINE SegmentToken query(Band band, int32_t i) const {
    if (query_tokens != nullptr) return query_tokens[i];
    const int64_t diagonal = lesser<int64_t>(int64_t{i} + sequence.shift, INT32_MAX);
    return {0, static_cast<int32_t>(diagonal), sequence.keys_seen(band).of(i)};
  }

  // In a view whose rows are numbered as q's are.
  REGARD_INLINE int64_t query_offset(const View& view, int32_t head, int32_t i) const {
    return view.offset(batch, head, sequence.queries.first_row + i);
  }

  REGARD_INLINE RowStats stats(const View& view, int32_t head, int32_t i) const {
    const float* columns = view.at<float>(query_offset(view, head, i));
    return {columns[0], columns[view.column_stride]};
  }

  // In an array of one value for each head of each query of the call.
  REGARD_INLINE int64_t row_number(int32_t heads, int32_t head, int32_t i) const {
    return queries_before * heads + int64_t{head} * queries() + i;
  }
};

// Queries of one head; or, where a sequence is short, all of its queries for several heads of a group.
struct Panel {
  Interval heads, queries;

  REGARD_INLINE int rows() const { return heads.size() * queries.size(); }

  template <class Visit>
  REGARD_INLINE void for_each_row(Visit visit) const {
    int row = 0;
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      for (int32_t i = queries.begin; i < queries.end; ++i) visit(row++, head, i);
    }
  }
};

// Consecutive panels. A task keeps them in the second-level cache while the keys stream past.
struct Panels {
  int64_t first = 0;
  int32_t count = 0;
};

// Cuts the rows of one key-value head into panels, which are numbered by queries and then by heads.
class PanelGrid {
 public:
  REGARD_INLINE PanelGrid(int32_t queries, int32_t group, int most_rows)
      : queries_(queries),
        group_(group),
        panel_queries_(clamped(queries, 1, most_rows)),
        panel_heads_(lesser(most_rows / panel_queries_, group)),
        across_heads_(ceil_div(group, panel_heads_)) {}

  REGARD_INLINE int rows() const { return panel_queries_ * panel_heads_; }
  REGARD_INLINE int64_t count() const { return first_from(queries_); }

  // The first panel that has no query before this one.
  REGARD_INLINE int64_t first_from(int32_t query) const {
    return int64_t{ceil_div(lesser(query, queries_), panel_queries_)} * across_heads_;
  }

  REGARD_INLINE Panel panel(int32_t kv_head, int64_t number) const {
    const Interval members = part_of({0, group_}, panel_heads_, static_cast<int32_t>(number % across_heads_));
    return {{kv_head * group_ + members.begin, kv_head * group_ + members.end},
            part_of({0, queries_}, panel_queries_, static_cast<int32_t>(number / across_heads_))};
  }

  // All the heads and queries that these panels have, for these key-value heads.
  REGARD_INLINE Panel bounds(Interval kv_heads, Panels panels) const {
    const Panel first = panel(kv_heads.begin, panels.first);
    const Panel last = panel(kv_heads.end - 1, panels.first + panels.count - 1);
    if (first.queries.begin == last.queries.begin) return {hull(first.heads, last.heads), first.queries};
    return {{kv_heads.begin * group_, kv_heads.end * group_}, hull(first.queries, last.queries)};
  }

 private:
  int32_t queries_, group_, panel_queries_, panel_heads_, across_heads_;
};

// A query's softmax over some of its keys: dim_v weighted sums of values, then their `RowStats`.
REGARD_INLINE constexpr int partial_floats(const Problem& problem) { return pitch_for(problem.dim_v + 2); }

struct ForwardTask {
  const Entry* entry = nullptr;
  Interval kv_heads;
  Panels panels;  // of each of those heads
  Interval keys;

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

// The float32 sums of a window of dbias, from `first_head`, `first_query` and `first_key` on.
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
  BiasSums dbias;
  const float* deltas = nullptr;  // by `Entry::row_number`
};

}  // namespace regard::cpu
