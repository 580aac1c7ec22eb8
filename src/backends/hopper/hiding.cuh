// Masking: sets hidden scores to -inf. It runs only on the tiles that the scheduler has flagged as masked.
#pragma once

#include "backends/hopper/step.cuh"
#include "semantics/drafts.hpp"

namespace regard::hopper {

// One bit for each value that a lane has of one row, in the order of their columns.
template <int Columns>
using RowBits = std::conditional_t<(Columns > 128), uint64_t, uint32_t>;

// The bit for a lane's value i, and the column for a bit.
REGARD_SM90 constexpr int bit_of(int i) { return i / 4 * 2 + i % 2; }
REGARD_SM90 int column_of_bit(int bit) { return bit / 2 * 8 + bit % 2 + lane_column(); }

// The bits of the lane's values that lie left of `column`, which must not be negative.
template <int Columns>
REGARD_SM90 RowBits<Columns> bits_before(int column) {
  const uint32_t rounded_up = column + 7 - lane_column();
  const uint32_t count = rounded_up / 8 + (rounded_up - 1) / 8;  // of even columns, and of odd ones
  if constexpr (Columns > 128) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  } else {
    return __funnelshift_lc(~0U, 0, count);
  }
}

// Finds which of a lane's scores are visible under every kind of mask, for `apply` to hide the rest.
template <Tiling T>
class Hiding {
 public:
  REGARD_SM90 Hiding(const Params& params, const Step& step, Consumer consumer) {
    const int rows[2] = {own_row<T>(params, consumer, 0).token, own_row<T>(params, consumer, 1).token};
    // A row sees the columns of `sees`, moved right by `moves`.
    Interval sees[2] = {step.band, step.band};
    int moves[2] = {rows[0], rows[1]};
    if (params.problem.segmented()) [[unlikely]] {
      keep_branch(gridDim.y);
      unrolled<2>([&](int half) {
        sees[half] = own_token<T>(params, step.batch, step.own.begin + rows[half]).sees;
        moves[half] = -step.other.begin;
      });
    }
    unrolled<2>([&](int half) {
      const int row = rows[half];
      visible_[half] = within(sees[half], moves[half], row < step.own.count ? step.other.count : 0);
      if constexpr (T.takes_blocks()) {
        if (step.block_mask >= 0) visible_[half] &= by_block_mask(params, step, row);
      }
      if constexpr (T.takes_masks()) {
        if (params.problem.mask.given()) visible_[half] &= by_mask(params, step, row);
      }
      if constexpr (T.general()) {
        if (params.visibility.queries.blocks != nullptr) visible_[half] &= by_segments(params, step, row);
      }
      if constexpr (takes_drafts<T>) {
        if (params.problem.draft_mask.given()) hide_other_branches(params.problem, step, row, visible_[half]);
      }
    });
  }

  REGARD_SM90 void apply(Fragment<T.columns>& scores, float hidden = -infinity) const {
    // Row by row, so that one instruction can turn a byte of bits into predicates.
    unrolled<2>([&](int half) {
      scores.each([&](float& x, int i) {
        if (half_of(i) == half) x = (visible_[half] >> bit_of(i) & 1) != 0 ? x : hidden;
      });
    });
  }

 private:
  using Bits = RowBits<T.columns>;

  // The bits of the columns that lie both in the moved interval and among the first `count`.
  REGARD_SM90 static Bits within(Interval sees, int move, int count) {
    const auto before = [&](int end) {
      return bits_before<T.columns>(__viaddmin_s32_relu(end, move, count));
    };
    return before(sees.end) & ~before(sees.begin);
  }

  // Picks the lane's 8 bits from a word that covers the tile's nth 32 columns. The lane has two bits in each
  // byte, and the multiplication gathers them in the top byte.
  REGARD_SM90 static Bits lane_bits(uint32_t word, int n) {
    return Bits{(word >> lane_column() & 0x03030303U) * 0x01041040U >> 24} << 8 * n;
  }

  REGARD_SM90 static Bits by_block_mask(const Params& params, const Step& step, int row) {
    const gpu::PackedBlockMask& mask = block_lists<T>(params).masks[step.block_mask];
    const uint32_t first = static_cast<uint32_t>(step.other.begin) % sparse_block_tokens / 32;
    const int own = row_in_block<T>(step.own) + row;
    Bits bits = 0;
    unrolled<T.columns / 32>([&](int n) { bits |= lane_bits(__ldg(&mask.words[first + n][own]), n); });
    return bits;
  }

  REGARD_SM90 static Bits by_mask(const Params& params, const Step& step, int row) {
    const View& words =
        T.owns_queries() ? params.visibility.mask_bits_by_query : params.visibility.mask_bits_by_key;
    Bits bits = 0;
    unrolled<T.columns / 32>([&](int word) {
      if (row >= step.own.count || 32 * word >= step.other.count) return;
      const uint32_t all = *words.at<uint32_t>(
          words.offset(step.batch, step.head, step.other.begin / 32 + word, step.own.begin + row));
      bits |= lane_bits(all, word);
    });
    return bits;
  }

  REGARD_SM90 static Bits by_segments(const Params& params, const Step& step, int row) {
    const SegmentToken own = own_token<T>(params, step.batch, step.own.begin + row);
    Bits bits = 0;
#pragma unroll 4
    for (int bit = 0; bit < T.columns / 4; ++bit) {
      const SegmentToken& other = other_token<T>(params, step.batch, step.other.begin + column_of_bit(bit));
      bits |= Bits{sees(own, other, band_seen<T>(params.problem))} << bit;
    }
    return bits;
  }

  // In a tree of draft tokens, hides the drafts that `draft_mask` keeps from this row.
  REGARD_SM90 static void hide_other_branches(const Problem& problem, const Step& step, int row, Bits& bits) {
    const DraftTree tree(problem, step.batch, sequence_of(problem, step.batch));
    const int cached = clamped(tree.cache().end - step.other.begin, 0, T.columns);
#pragma unroll 1
    for (Bits left = bits & ~bits_before<T.columns>(cached); left != 0; left &= left - 1) {
      const int bit = __ffsll(static_cast<int64_t>(left)) - 1;
      if (tree.hides(step.own.begin + row, step.other.begin + column_of_bit(bit))) bits ^= Bits{1} << bit;
    }
  }

  Bits visible_[2];
};

}  // namespace regard::hopper
