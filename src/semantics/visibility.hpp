// Which keys a query sees by position. The primitive is an interval; the rest follows from it.
#pragma once

#include "base/portable.hpp"

namespace regard {

// [begin, end), which is empty where end <= begin.
struct Interval {
  int32_t begin = 0;
  int32_t end = 0;

  REGARD_INLINE constexpr bool empty() const { return end <= begin; }
  REGARD_INLINE constexpr int32_t size() const { return empty() ? 0 : end - begin; }
  REGARD_INLINE constexpr bool contains(int32_t index) const { return begin <= index && index < end; }

  REGARD_INLINE constexpr Interval operator&(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }

  // The tiles of `tile` indices that overlap the interval, and those that lie wholly inside it.
  REGARD_INLINE constexpr Interval tiles_touched(int32_t tile) const {
    return empty() ? Interval{} : Interval{begin / tile, ceil_div(end, tile)};
  }
  REGARD_INLINE constexpr Interval tiles_covered(int32_t tile) const {
    return empty() ? Interval{} : Interval{ceil_div(begin, tile), end / tile};
  }
};

// Causal and window as one rule: how far a key may lie to each side of its query's diagonal.
struct Band {
  // An unlimited side. It exceeds any distance between two positions, and adding a position cannot overflow.
  static constexpr int64_t open = int64_t{1} << 40;
  int64_t left = open;
  int64_t right = open;

  REGARD_INLINE constexpr bool bounded() const { return left < open || right < open; }

  // `distance` is the key's position less that of the query's diagonal.
  REGARD_INLINE constexpr bool contains(int64_t distance) const {
    return -left <= distance && distance <= right;
  }

  // The same rule from a key's point of view.
  REGARD_INLINE constexpr Band mirrored() const { return {right, left}; }

  REGARD_INLINE constexpr Interval around(int64_t diagonal, Interval within) const {
    return {static_cast<int32_t>(clamped<int64_t>(diagonal - left, within.begin, within.end)),
            static_cast<int32_t>(clamped<int64_t>(diagonal + right + 1, within.begin, within.end))};
  }
};

// What the tokens of one side of a sequence see of the other side. Both ends of a token's interval grow
// with its index, so a tile's first and last tokens bound what the whole tile sees.
struct BandMask {
  Band band;
  int64_t shift = 0;   // token i's diagonal is token i + shift of the other side
  int32_t others = 0;  // the other side's length

  REGARD_INLINE constexpr Interval of(int32_t index) const { return band.around(index + shift, {0, others}); }

  // What at least one of these tokens sees, and what all of them see. `tokens` must not be empty.
  REGARD_INLINE constexpr Interval of_any(Interval tokens) const {
    return {of(tokens.begin).begin, of(tokens.end - 1).end};
  }
  REGARD_INLINE constexpr Interval of_all(Interval tokens) const {
    return {of(tokens.end - 1).begin, of(tokens.begin).end};
  }
};

}  // namespace regard
