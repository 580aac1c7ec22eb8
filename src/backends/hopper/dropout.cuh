// Dropout's keep bits for a lane's share of one tile. They do not depend on the scores, so they are drawn
// while the tensor cores compute those. One Philox call decides a *cell* of 4 queries by 4 keys; see
// semantics/dropout.hpp.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <Tiling T>
class KeptBits {
 public:
  REGARD_SM90 void draw(const Dropout& dropout, PhiloxKey key, const Step& step, Consumer consumer,
                        ExtrasOf<T> extras) {
    if (!extras.has(Extras::dropout_off_grid)) {
      draw_cells(dropout, key, step, consumer);
    } else {
      draw_singly(dropout, key, step, consumer);
    }
  }

  REGARD_SM90 void keep_all() {
    unrolled<words>([&](int w) { word_[w] = ~0U; });
  }

  REGARD_SM90 bool operator[](int i) const { return (word_[i / 32] >> bit_of(i) & 1) != 0; }

  REGARD_SM90 void zero_dropped(Fragment<T.columns>& values) const {
    // In the order of the bits, so that one instruction can turn a byte of them into predicates.
    unrolled<32 * words>([&](int place) {
      const int i = place / 32 * 32 + value_at(place % 32);
      if (i < values.size) values[i] = (*this)[i] ? values[i] : 0;
    });
  }

  REGARD_SM90 void zero_dropped(Fragment<T.columns>& values, int slice) const {
    values.each_in(slice, [&](float& x, int i) { x = (*this)[i] ? x : 0; });
  }

 private:
  static constexpr int words = ceil_div(T.columns, 64);
  // In a cell's 16 bits, the distance between neighbouring own tokens, and between neighbouring other tokens.
  static constexpr int own_stride = T.owns_queries() ? 4 : 1;
  static constexpr int other_stride = T.owns_queries() ? 1 : 4;

  // The bit for the lane's value i. A word holds the lane's half of four cells, one for every 16 columns.
  REGARD_SM90 static constexpr int bit_of(int i) {
    const int cell = i / 8 % 4;
    return cell / 2 * 16 + (2 * half_of(i) + cell % 2) * own_stride + (i % 2 + i / 4 % 2 * 2) * other_stride;
  }

  // The inverse of `bit_of`, within one word.
  REGARD_SM90 static constexpr int value_at(int bit) {
    const int own = bit % 16 / own_stride % 4;
    const int other = bit % 16 / other_stride % 4;
    return (bit / 16 * 2 + own % 2) * 8 + other / 2 * 4 + own / 2 * 2 + other % 2;
  }

  // Two lanes that are 4 apart share each cell. They draw alternate cells, and swap them by a shuffle.
  REGARD_SM90 void draw_cells(const Dropout& dropout, PhiloxKey key, const Step& step, Consumer consumer) {
    const uint32_t own_origin = T.owns_queries() ? dropout.origin_query : dropout.origin_key;
    const uint32_t other_origin = T.owns_queries() ? dropout.origin_key : dropout.origin_query;
    const int odd = lane() / 4 % 2;
    const uint32_t own = cell_of(own_origin + step.own.begin + consumer.row(0));
    const uint32_t other = cell_of(other_origin + step.other.begin + 16 * odd + lane_column());
    const auto cell = [&](int column) -> uint32_t {
      if (column >= T.columns) return 0;
      return T.owns_queries() ? dropout.keep_cell(key, step.batch, step.head, own, other + column / 4)
                              : dropout.keep_cell(key, step.batch, step.head, other + column / 4, own);
    };
    const auto my_half = [&](uint32_t cells) {
      return cells >> odd * own_stride & (T.owns_queries() ? 0x0F0F0F0FU : 0x55555555U);
    };
    unrolled<words>([&](int w) {
      const uint32_t mine = cell(64 * w) | cell(64 * w + 32) << 16;
      const uint32_t theirs = __shfl_xor_sync(all_lanes, mine, 4);
      word_[w] = my_half(odd != 0 ? theirs : mine) | my_half(odd != 0 ? mine : theirs) << own_stride;
    });
  }

  // The slow path, for an origin that is no multiple of 16. It makes one Philox call for each value.
  REGARD_SM90 void draw_singly(const Dropout& dropout, PhiloxKey key, const Step& step, Consumer consumer) {
    unrolled<words>([&](int w) {
      word_[w] = 0;
#pragma unroll 1
      for (int i = 32 * w; i < 32 * w + 32; ++i) {
        const int32_t own = step.own.begin + consumer.row(half_of(i));
        const int32_t other = step.other.begin + column_of(i) + lane_column();
        const bool kept = T.owns_queries() ? dropout.keep(key, step.batch, step.head, own, other)
                                           : dropout.keep(key, step.batch, step.head, other, own);
        word_[w] |= uint32_t{kept} << bit_of(i);
      }
    });
  }

  uint32_t word_[words];
};

}  // namespace regard::hopper
