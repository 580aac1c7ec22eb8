// Segment ids, resolved once for each token so that kernels need no search.
#pragma once

#include "semantics/sequence.hpp"

namespace regard {

// Where one id occurs on one side of a sequence: from its first token to its last.
using Run = Interval;

struct alignas(16) SegmentToken {
  static constexpr int32_t padding = -1;

  // Equal where the ids are equal. `padding` for id 0 and beyond the length.
  int32_t segment = padding;
  // A key's position, or the position on a query's diagonal.
  int32_t position = 0;
  // The other side's tokens that this token may see. With `segments_are_runs`, it sees all of them.
  Interval sees;
};

REGARD_INLINE bool sees(const SegmentToken& query, const SegmentToken& key, Band band) {
  return query.segment == key.segment && query.segment != SegmentToken::padding &&
         band.contains(int64_t{key.position} - query.position);
}

// Resolves a token that is not padding. `queries` and `keys` are the runs of its id, and the other side's run
// may be empty.
REGARD_INLINE SegmentToken resolve_token(const Problem& problem, Role role, int32_t batch, int32_t index,
                                         int32_t segment, Run queries, Run keys) {
  const auto narrowed = [](int64_t value) {
    return static_cast<int32_t>(clamped<int64_t>(value, INT32_MIN, INT32_MAX));
  };
  const bool is_query = role == Role::query;
  const Run other = (is_query ? keys : queries).empty() ? Run{} : is_query ? keys : queries;
  const IndexView& positions = side_of(problem, role).positions;
  if (positions.given()) return {segment, narrowed(positions(batch, index)), other};

  const int64_t shift = shift_between(problem, queries.size(), keys.size());
  if (is_query) {
    const int64_t diagonal = index - queries.begin + shift;
    return {segment, narrowed(diagonal), problem.band.around(other.begin + diagonal, other)};
  }
  const int32_t position = index - keys.begin;
  return {segment, position, problem.band.mirrored().around(other.begin + (position - shift), other)};
}

}  // namespace regard
