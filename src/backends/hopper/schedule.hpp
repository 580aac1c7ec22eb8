// The order in which a kernel's work is handed out.
//
// A *unit* is a head, or a part of a key-value head's group. An *item* is one own tile of one unit. Items are
// numbered by *tickets*, in the order in which they should start.
#pragma once

#include "backends/gpu/divisor.hpp"

namespace regard::hopper {

using gpu::Divisor;

// Sequences in the order in which they are worked on, and one more entry that holds the total.
struct RankedSequence {
  int32_t batch;
  int32_t tiles_before;
};

// Units run in sections, whose streamed tensors stay in L2.
struct SectionLimits {
  int32_t tokens = 0;
  int32_t least_units = 1;
  int32_t last_items = 0;  // the last section is at least this long, to end with its shortest items
};

struct Place {
  int32_t unit;
  int32_t turn;  // among the unit's tiles
};

// Within a section, all units' first tiles come first. `Size` is `Divisor` where the host can prepare one.
template <class Size>
class Sections {
 public:
  Sections() = default;

  // For at least one unit and tile, with so many tokens streamed past each.
  REGARD_INLINE Sections(SectionLimits limits, int32_t units, int32_t tiles, int32_t streamed)
      : tiles_(tiles) {
    const int64_t fitting = greater(limits.tokens / greater(streamed, 1), 1);
    const auto usual = static_cast<int32_t>(lesser<int64_t>(fitting * limits.least_units, units));
    last_begin_ = units - clamped(ceil_div(limits.last_items, tiles), usual, units);
    odd_begin_ = last_begin_ / usual * usual;
    usual_ = Size(usual);
    odd_ = Size(greater(last_begin_ - odd_begin_, 1));
    last_ = Size(units - last_begin_);
  }

  REGARD_INLINE Place find(int32_t ticket) const {
    const int32_t unit = ticket / tiles_;
    const int32_t begin = unit >= last_begin_ ? last_begin_ : unit - unit % usual_;
    const Size size = unit >= last_begin_ ? last_ : unit >= odd_begin_ ? odd_ : usual_;
    const int32_t within = ticket - begin * value_of(tiles_);
    return {begin + within % size, within / size};
  }

 private:
  REGARD_INLINE static int32_t value_of(int32_t size) { return size; }
  REGARD_INLINE static int32_t value_of(Divisor size) { return size.value(); }

  Size tiles_{}, usual_{}, odd_{}, last_{};
  int32_t odd_begin_ = 0, last_begin_ = 0;
};

struct Schedule {
  uint32_t* counter = nullptr;  // of tickets taken. Without it, blocks step by the grid's size.
  int32_t units = 0;            // in a batch entry
  Divisor units_per_kv_head;
  Divisor heads_per_unit;
  // Where the own side is ragged, each sequence has its own sections.
  const RankedSequence* ranking = nullptr;
  SectionLimits limits;
  // Otherwise the whole batch has.
  int32_t items = 0;
  int32_t tiles = 0;  // in a unit
  Sections<Divisor> sections;
  bool batch_fastest = false;  // so that a bias that the batch shares is reused while in L2
  Divisor fastest;
  int32_t period = 1;  // in tiles; see Scheduler::skipped_tiles
};

}  // namespace regard::hopper
