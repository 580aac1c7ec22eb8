// The sizes of tiles, and the arithmetic of cutting tokens into them.
#pragma once

#include "semantics/problem.hpp"

namespace regard::cpu {

// A tile of scores is a panel of queries by a block of keys. These sizes fix the order of every sum.
inline constexpr int max_panel_rows = 64;
inline constexpr int max_block_keys = 256;
inline constexpr int prefill_block_keys = 192;
inline constexpr int backward_block_keys = 128;
inline constexpr int backward_panel_rows = 64;
inline constexpr int max_decode_rows = 24;  // one panel

// No tile lies in two blocks of a block-sparse mask.
static_assert(sparse_block_tokens == backward_block_keys && sparse_block_tokens % backward_panel_rows == 0);

REGARD_INLINE int forward_panel_rows(const Problem& problem) {
  if (problem.blocks.given()) return backward_panel_rows;
  return problem.band.bounded() ? 24 : 48;  // shorter panels waste less along the edges of a band
}

REGARD_INLINE int forward_block_keys(const Problem& problem, bool decodes) {
  if (problem.blocks.given()) return sparse_block_tokens;
  return decodes ? max_block_keys : prefill_block_keys;
}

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

}  // namespace regard::cpu
