// One batch entry, as the kernels see it.
#pragma once

#include "backends/cpu/tiles.hpp"
#include "semantics/segments.hpp"

namespace regard::cpu {

struct Entry {
  int32_t batch = 0;
  Sequence sequence;
  int64_t queries_before = 0;  // in all earlier entries
  // These are null without segments. The keys' arrays have room for a vector beyond their end.
  const SegmentToken* query_tokens = nullptr;
  const int32_t* key_segments = nullptr;
  const int32_t* key_positions = nullptr;

  REGARD_INLINE int32_t queries() const { return sequence.queries.length; }
  REGARD_INLINE int32_t keys() const { return sequence.keys.length; }

  // Whether so few rows share a key that it is read in place, not packed.
  REGARD_INLINE bool decodes(const Problem& problem) const {
    return int64_t{queries()} * problem.group <= max_decode_rows;
  }

  // A query's segment, position and visible keys. Without segment ids, the sequence is one segment.
  REGARD_INLINE SegmentToken query(Band band, int32_t i) const {
    if (query_tokens != nullptr) return query_tokens[i];
    const int64_t diagonal = lesser<int64_t>(int64_t{i} + sequence.shift, INT32_MAX);
    return {0, static_cast<int32_t>(diagonal), sequence.keys_seen(band).of(i)};
  }

  // A query's offset in a view whose rows are numbered as q's are.
  REGARD_INLINE int64_t query_offset(const View& view, int32_t head, int32_t i) const {
    return view.offset(batch, head, sequence.queries.first_row + i);
  }

  REGARD_INLINE RowStats stats(const View& view, int32_t head, int32_t i) const {
    const float* columns = view.at<float>(query_offset(view, head, i));
    return {columns[0], columns[view.column_stride]};
  }

  // A query's place in an array of one value for each head of each query of the call.
  REGARD_INLINE int64_t row_number(int32_t heads, int32_t head, int32_t i) const {
    return queries_before * heads + int64_t{head} * queries() + i;
  }
};

}  // namespace regard::cpu
