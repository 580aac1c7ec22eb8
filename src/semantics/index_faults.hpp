// What can be wrong with the values of index tensors. The host and the GPUs apply the same rules.
#pragma once

#include "semantics/blocks.hpp"
#include "semantics/sequence.hpp"

namespace regard {

// The rule that a value breaks. Each comment says what must hold.
enum class Rule : uint8_t {
  none,
  offset,             // in range, and in order with all the others
  length,             // fits the sequence's room
  coverage,           // bias, masks and segments are as long as the sequence
  packed_reading,     // a mask or a bias does not run over all packed tokens; see Side::spanned_by_scores
  page,               // exists
  run,                // see Problem::segments_are_runs
  position,           // fits int32
  one_sided_padding,  // see Problem::needs_padding_on_both_sides
  block,              // exists, and follows the one before it in its row
  block_mask,         // exists, or is -1
  // The rest are an append's.
  new_offset,  // in range, and not below the one before
  room,        // the cache holds the old tokens and the new
  slot,        // exists, or is -1
  angle,       // cos and sin cover the new tokens' positions
};

// A bad value and where it is, packed in 64 bits so that a GPU can report it with one store. The sequence's
// number and the value saturate.
struct alignas(uint64_t) IndexFault {
  static constexpr int32_t last_sequence = (1 << 27) - 1;

  IndexFault() = default;
  REGARD_INLINE IndexFault(Rule broken, Role role, int32_t in_sequence, int64_t found)
      : place_(static_cast<uint32_t>(lesser(in_sequence, int32_t{last_sequence})) << 5 |
               static_cast<uint32_t>(role) << 4 | static_cast<uint32_t>(broken)),
        value_(static_cast<int32_t>(clamped<int64_t>(found, INT32_MIN, INT32_MAX))) {}

  REGARD_INLINE explicit operator bool() const { return rule() != Rule::none; }
  REGARD_INLINE Rule rule() const { return static_cast<Rule>(place_ & 15); }
  REGARD_INLINE Role role() const { return static_cast<Role>(place_ >> 4 & 1); }
  REGARD_INLINE int32_t sequence() const { return static_cast<int32_t>(place_ >> 5); }
  REGARD_INLINE int32_t value() const { return value_; }

 private:
  uint32_t place_ = 0;
  int32_t value_ = 0;
};

// Checks one sequence's length. The side's offsets must have been checked.
REGARD_INLINE IndexFault length_fault(const Side& side, Role role, int32_t batch) {
  const Span span = span_of(side, batch);
  const int64_t length = side.lengths.given() ? side.lengths(batch) : span.room;
  if (length < 0 || length > span.room) return {Rule::length, role, batch, length};
  if (length > side.max_length) return {Rule::coverage, role, batch, length};
  if (side.spanned_by_scores && length > 0 && span.first_row > 0)
    return {Rule::packed_reading, role, batch, span.first_row};
  return {};
}

REGARD_INLINE bool is_page(const Paging& paging, int64_t page) {
  return page >= 0 && page < paging.total_pages;
}
REGARD_INLINE bool is_position(int64_t position) { return position >= INT32_MIN && position <= INT32_MAX; }

// Checks one entry of a row of blocks that has some of the sequence's queries. With packed keys, a block may
// lie beyond the last key, just as a mask may be wider than the sequence.
REGARD_INLINE IndexFault block_fault(const Problem& problem, int32_t batch, const BlockRow& row,
                                     int32_t entry) {
  const int64_t block = row.given_block(entry);
  if (block == BlockRow::none) return {};
  const bool exists = problem.keys.packed() || block < ceil_div(problem.keys.capacity, sparse_block_tokens);
  if (!exists || !row.rises(entry)) return {Rule::block, Role::key, batch, block};
  const int64_t mask = row.given_mask(entry);
  if (mask < BlockRow::none || mask >= problem.blocks.mask_count)
    return {Rule::block_mask, Role::key, batch, mask};
  return {};
}

// Checks for padding on one side alone. The flags say whether each side has segment id 0 within its length.
REGARD_INLINE IndexFault padding_fault(const Problem& problem, int32_t batch, bool in_queries, bool in_keys) {
  const Role role = in_queries ? Role::query : Role::key;
  const Side& other = in_queries ? problem.keys : problem.queries;
  if (!problem.needs_padding_on_both_sides || in_queries == in_keys ||
      span_of(other, batch).length < other.capacity)
    return {};
  return {Rule::one_sided_padding, role, batch, 0};
}

}  // namespace regard
