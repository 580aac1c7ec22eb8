// The order in which work tiles start. Heads run in *sections*, few enough at a time that the tensors they
// stream stay in L2. Within a section, every head's first tile comes before any head's second, and so on.
// Callers rank a head's longest tile first, which makes this longest-first scheduling.
#pragma once

#include <type_traits>

#include "backends/gpu/divisor.hpp"

namespace regard::gpu {

// `Size` is an integer, or `Divisor` where the host can prepare one.
template <class Size>
class TileOrder {
 public:
  using Index = std::conditional_t<std::is_same_v<Size, Divisor>, int32_t, Size>;

  struct Place {
    Index head;  // counted over the whole batch, or over one sequence
    Index rank;  // among the head's tiles
  };

  TileOrder() = default;

  // There must be at least one head and one tile. The last section gets at least `last_tiles` tiles, so that
  // the grid ends on short ones.
  REGARD_INLINE TileOrder(Index heads, Index tiles, int64_t heads_per_section, Index last_tiles = 0)
      : tiles_(tiles) {
    const auto usual = static_cast<Index>(lesser<int64_t>(heads_per_section, heads));
    last_begin_ = heads - clamped(ceil_div(last_tiles, tiles), usual, heads);
    odd_begin_ = last_begin_ / usual * usual;
    usual_ = Size(usual);
    odd_ = Size(greater<Index>(last_begin_ - odd_begin_, 1));
    last_ = Size(heads - last_begin_);
  }

  REGARD_INLINE Place find(Index work) const {
    const Index head = work / tiles_;
    const Index begin = head >= last_begin_ ? last_begin_ : head - head % usual_;
    const Size size = head >= last_begin_ ? last_ : head >= odd_begin_ ? odd_ : usual_;
    const Index within = work - begin * value_of(tiles_);
    return {begin + within % size, within / size};
  }

 private:
  REGARD_INLINE static Index value_of(Index size) { return size; }
  REGARD_INLINE static Index value_of(Divisor size) { return size.value(); }

  // Sections have `usual_` heads, then one may have the `odd_` heads that are left over, and the last has
  // `last_`.
  Size tiles_{}, usual_{}, odd_{}, last_{};
  Index odd_begin_ = 0, last_begin_ = 0;
};

}  // namespace regard::gpu
