// Where a sequence's tokens lie. Whatever the index tensors hold, every row named here is inside its tensor.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

// One side of one sequence: token i is at row `first_row + i` of its batch entry.
struct Span {
  int32_t first_row = 0;
  int32_t length = 0;
  int32_t room = 0;  // rows from `first_row` to the next sequence; those from `length` on are padding
};

REGARD_INLINE Span span_of(const Side& side, int32_t batch) {
  int64_t first = 0;
  int64_t end = side.capacity;
  if (side.packed()) {
    first = clamped<int64_t>(side.offsets(batch), 0, side.capacity);
    end = clamped<int64_t>(side.offsets(int64_t{batch} + 1), first, side.capacity);
  }
  int64_t length = lesser<int64_t>(end - first, side.max_length);
  if (side.lengths.given()) length = clamped<int64_t>(side.lengths(batch), 0, length);
  return {static_cast<int32_t>(first), static_cast<int32_t>(length), static_cast<int32_t>(end - first)};
}

// The rows of a packed side that belong to some sequence's room. Those outside are padding too.
REGARD_INLINE Interval covered_rows(const Side& side, int32_t batch_size) {
  if (batch_size == 0) return {};
  const Span last = span_of(side, batch_size - 1);
  return {span_of(side, 0).first_row, last.first_row + last.room};
}

REGARD_INLINE int32_t shift_between(const Problem& problem, int32_t queries, int32_t keys) {
  return problem.bottom_right ? keys - queries : problem.shift;
}

struct Sequence {
  Span queries, keys;
  int32_t shift = 0;

  // These two do not apply to a call with segment ids; see segments.hpp.
  REGARD_INLINE BandMask keys_seen(Band band) const { return {band, shift, keys.length}; }
  REGARD_INLINE BandMask queries_seeing(Band band) const {
    return {band.mirrored(), -int64_t{shift}, queries.length};
  }
};

REGARD_INLINE Sequence sequence_of(const Problem& problem, int32_t batch) {
  const Span queries = span_of(problem.queries, batch);
  const Span keys = span_of(problem.keys, batch);
  return {queries, keys, shift_between(problem, queries.length, keys.length)};
}

// A key's coordinates in k and v.
struct Slot {
  int32_t batch = 0;
  int32_t row = 0;
};

// Needs key < keys.length. So the clamp always has a page to choose: with no pages, every length is 0.
REGARD_INLINE Slot slot_of(const Paging& paging, int32_t batch, const Span& keys, int32_t key) {
  if (!paging.given()) return {batch, keys.first_row + key};
  const int64_t page = paging.table(batch, key / paging.page_size);
  return {static_cast<int32_t>(clamped<int64_t>(page, 0, paging.total_pages - 1)), key % paging.page_size};
}

}  // namespace regard
