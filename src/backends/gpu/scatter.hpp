// Gradients to which any block may add at any element: drelative_bias and dscore_floats. A wave first sums
// what it can of its tile, and then adds atomically to `ScatteredSums`. term_gradients.hpp allocates those
// and writes them out.
//
// A lane numbers its own rows r and columns c of a tile from 0, as arch/kernel.hpp's layouts place them.
#pragma once

#include <type_traits>

#include "arch/kernel.hpp"
#include "semantics/score_function.hpp"

namespace regard::gpu {

// Sums for atomic addition. They are float32, or with `deterministic` fixed-point numbers that span float32's
// range. Integer addition is associative, so those give the same bits in any order.
struct ScatteredSums {
  // A limb takes this many bits of each term, and the rest of its 64 are for carries.
  static constexpr int limb_bits = 32;
  static constexpr int limb_count = 8;
  static constexpr int least_exponent = -128;

  float* floats = nullptr;    // [copy][element]. With `limbs`, only infinities and NaN go here
  uint64_t* limbs = nullptr;  // [limb][copy][element], or null
  int64_t count = 0;          // 0 where the gradient is not wanted
  int32_t copies = 1;         // a power of two. Copies spread the contention on a small gradient

  REGARD_INLINE bool wanted() const { return count > 0; }

  // `spread` picks the copy, so it should differ between blocks. A fixed-point sum does not depend on it.
  template <class Arch>
  REGARD_DEVICE void add(int64_t element, float term, int32_t spread) const {
    constexpr int fraction_bits = 23;
    const int64_t place = (spread & (copies - 1)) * count + element;
    const auto bits = bits_as<uint32_t>(term);
    const auto exponent = static_cast<int>(bits >> fraction_bits & 0xFF);
    if (exponent == 0) return;
    if (limbs == nullptr || exponent == 0xFF) return Arch::atomic_add(floats + place, term);

    const uint64_t digits = (bits & ((1U << fraction_bits) - 1)) | 1U << fraction_bits;
    const int lowest_bit = exponent - 127 - fraction_bits - least_exponent;
    uint64_t rest = lowest_bit < 0 ? digits >> -lowest_bit : digits << lowest_bit % limb_bits;
    uint64_t* limb = limbs + greater(lowest_bit, 0) / limb_bits * (copies * count) + place;
    REGARD_NO_UNROLL
    for (; rest != 0; rest >>= limb_bits, limb += copies * count) {
      const uint64_t part = static_cast<uint32_t>(rest);
      Arch::atomic_add(limb, term < 0 ? -part : part);
    }
  }
};

struct TermGradients {
  ScatteredSums relative, floats;
  View places;  // only its strides: the element of `relative` for (batch, head, relative place)
};

// Calls add(column - row, sum) with sums that together make up each diagonal of a wave's tile, which has
// `arch::side` rows and the elements value(r, c). A diagonal that the tile lacks may come with a sum of 0.
template <class Arch, int Columns, class Value, class Add>
REGARD_DEVICE void sum_diagonals(Value value, Add add) {
  using Layout = typename Arch::Layout;
  const int first = Layout::first_column(Arch::lane()) - Layout::first_row(Arch::lane());
  if constexpr (std::is_same_v<Layout, arch::MmaLayout>) {
    constexpr int eights = Columns / 8;
    const int row = Layout::first_row(Arch::lane());
    const int pair = Arch::lane() % 4;
    const auto from = [](int lane_row, int lane_pair, float offered) {
      return bits_as<float>(Arch::shuffle(bits_as<uint32_t>(offered), lane_row % 8 * 4 + lane_pair % 4));
    };
    // The lane's own share of the diagonal `first + 8 * n + odd`.
    const auto own = [&](int n, int odd) {
      const float upper = n >= 0 && n < eights ? value(0, 2 * n + odd) : -0.0F;
      return n >= -1 && n + 1 < eights ? upper + value(1, 2 * n + 2 + odd) : upper;
    };
    // Three shuffles add the shares of diagonal `first + 8 * n` over 2, 4 and then 8 rows of lanes. Part of
    // each share comes from the round for n + 1, so n counts down.
    float later_two = 0;
    float later_four = 0;
    REGARD_UNROLL
    for (int n = eights; n >= -2; --n) {
      const float offered = row % 2 == 0 && pair == 3 ? own(n - 1, 1) : own(n, 1);
      const float two = own(n, 0) + from(row ^ 1, pair + 3 * (row % 2), offered);
      const float four = two + from(row + 2, pair + 1, pair < 1 ? later_two : two);
      const float all = four + from(row + 4, pair + 2, pair < 2 ? later_four : four);
      if (row < 2) add(first + 8 * n, all);
      later_two = two;
      later_four = four;
    }
  } else {
    REGARD_UNROLL
    for (int c = 0; c < Columns / arch::side * Layout::columns; ++c) {
      const int column = c / Layout::columns * arch::side + Layout::column_step(c % Layout::columns);
      REGARD_UNROLL
      for (int r = 0; r < Layout::rows; ++r) add(first + column - Layout::row_step(r), value(r, c));
    }
  }
}

// Adds a wave's tile of the scores' gradients to drelative_bias. Its rows are tokens of the side `Own`, and
// its first element has the relative place `corner`. The elements for which no place exists must be 0.
template <class Arch, Role Own, int Columns, class Value>
REGARD_DEVICE void add_relative_gradients(const TermGradients& to, int32_t batch, int32_t head,
                                          int64_t corner, int32_t spread, Value value) {
  const int64_t first = to.places.offset(batch, head, corner);
  const int64_t step = Own == Role::query ? to.places.row_stride : -to.places.row_stride;
  sum_diagonals<Arch, Columns>(value, [&](int diagonal, float sum) {
    // Where a hidden key's value is not finite, a tile may have NaN beyond the sequence.
    const int64_t element = first + diagonal * step;
    if (static_cast<uint64_t>(element) < static_cast<uint64_t>(to.relative.count))
      to.relative.add<Arch>(element, sum, spread);
  });
}

// Adds a wave's tile to dscore_floats, a column at a time. Where a load's index is the same for a whole row,
// column or tile, its gradients are first summed in registers, and cost one atomic addition.
template <class Arch, class Nodes, Role Own, int LaneRows>
class FloatGradients {
 public:
  REGARD_DEVICE FloatGradients(const TermGradients& to, Nodes nodes, int32_t spread)
      : sums_(to.floats), nodes_(nodes), spread_(spread) {
    each_load([&](Held* held, uint8_t /*varies*/) {
      REGARD_UNROLL
      for (int r = 0; r < LaneRows; ++r) held[r] = {0, -0.0F};
    });
  }

  // The callback for `ScoreEvaluation::backward`, for a score in the lane's row r. Every lane must run that
  // function for each of its scores.
  REGARD_DEVICE auto adder(int r) {
    return [this, r](int32_t element, float gradient, int32_t number, const ScoreNode& load) {
      if (load.depends_on == 0 || load.depends_on == by_column || load.depends_on == by_row) {
        Held& held = held_[number][load.depends_on == by_row ? r : 0];
        held = {element, held.sum + gradient};
      } else {
        sums_.add<Arch>(element, gradient, spread_);
      }
    };
  }

  REGARD_DEVICE void end_column() {
    each_load([&](Held* held, uint8_t varies) {
      if (varies == by_column) flush<all_lanes & ~row_lanes>(held[0]);
    });
  }

  REGARD_DEVICE void end_tile() {
    each_load([&](Held* held, uint8_t varies) {
      if (varies == 0) flush<all_lanes>(held[0]);
      if (varies != by_row) return;
      REGARD_UNROLL
      for (int r = 0; r < LaneRows; ++r) flush<row_lanes>(held[r]);
    });
  }

 private:
  static constexpr uint8_t by_row = Own == Role::query ? ScoreNode::on_query : ScoreNode::on_key;
  static constexpr uint8_t by_column = Own == Role::query ? ScoreNode::on_key : ScoreNode::on_query;
  static constexpr int all_lanes = Arch::wave_size - 1;
  static constexpr int row_lanes = Arch::Layout::row_lanes;

  struct Held {
    int32_t element;
    float sum;
  };

  template <class Visit>
  REGARD_DEVICE void each_load(Visit visit) {
    const auto step = [&](int32_t number, const ScoreNode& node) {
      if (node.op == ScoreOp::load_float) visit(held_[number], node.depends_on);
    };
    nodes_.template each<false>(step);
  }

  template <int Lanes>
  REGARD_DEVICE void flush(Held& held) const {
    const float sum = arch::reduce<Arch, Lanes>(held.sum, arch::Sum{});
    if ((Arch::lane() & Lanes) == 0) sums_.add<Arch>(held.element, sum, spread_);
    held.sum = -0.0F;
  }

  const ScatteredSums& sums_;
  Nodes nodes_;
  int32_t spread_;
  Held held_[Nodes::capacity][LaneRows];
};

}  // namespace regard::gpu
