// A square of a boolean mask, `block_tokens` on a side, as the bits that one wave holds.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

template <class Arch>
class MaskSquare {
 public:
  // `first` is the square's corner in the mask. Only `queries` rows and `keys` columns are read: later rows
  // repeat the last, and later columns are 0.
  REGARD_DEVICE MaskSquare(const View& mask, const Shape& first, int32_t queries, int keys) {
    bool visible = false;
    bool hidden = false;
    REGARD_UNROLL
    for (int n = 0; n < rows_per_lane; ++n) {
      const int32_t query = first.rows + lesser(n * Arch::wave_size + Arch::lane(), queries - 1);
      rows_[n] = read_bits(mask.at<uint8_t>(mask.offset(first.batch, first.heads, query, first.columns)),
                           mask.column_stride, keys);
      visible |= rows_[n] != 0;
      hidden |= rows_[n] != ~uint64_t{0} >> (block_tokens - keys);
    }
    summary_ = (Arch::any(visible) ? some_visible : 0) | (Arch::any(hidden) ? some_hidden : 0);
  }

  REGARD_DEVICE uint8_t summary() const { return summary_; }

  // Calls store(the first of 32 tokens of the other side, an own token, their bits), counted in the square.
  template <class Store>
  REGARD_DEVICE void for_each_word(Role own, Store store) const {
    REGARD_UNROLL
    for (int n = 0; n < 2 * rows_per_lane; ++n) {
      const int query = n / 2 * Arch::wave_size + Arch::lane();
      const int key = n % 2 * word_bits;
      const auto word = static_cast<uint32_t>(rows_[n / 2] >> key);
      if (own == Role::query) {
        store(key, query, word);
      } else {
        store(query - query % word_bits, key + query % word_bits, transposed(word));
      }
    }
  }

 private:
  static constexpr int word_bits = 32;
  static constexpr int rows_per_lane = block_tokens / Arch::wave_size;

  // Bit n is set where byte n is not 0.
  REGARD_DEVICE static uint32_t nonzero_bytes(uint32_t word) {
    return ((((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U) * 0x00204081U >> 28;
  }

  REGARD_DEVICE static uint64_t read_bits(const uint8_t* row, int64_t stride, int count) {
    uint64_t bits = 0;
    if (stride == 1 && count == block_tokens && reinterpret_cast<uintptr_t>(row) % arch::Chunk::bytes == 0) {
      REGARD_UNROLL
      for (int first = 0; first < block_tokens; first += arch::Chunk::bytes) {
        const arch::Chunk bytes = Arch::load(reinterpret_cast<const arch::Chunk*>(row + first));
        REGARD_UNROLL
        for (int n = 0; n < 4; ++n) bits |= uint64_t{nonzero_bytes(bytes.word[n])} << (first + 4 * n);
      }
    } else {
      for (int n = 0; n < count; ++n) bits |= uint64_t{Arch::load(row + n * stride) != 0} << n;
    }
    return bits;
  }

  // Transposes 32x32 bits over 32 lanes: lane r gives row r, and gets column r.
  REGARD_DEVICE static uint32_t transposed(uint32_t bits) {
    uint32_t low = 0x0000FFFFU;
    for (int distance = word_bits / 2; distance > 0; distance /= 2, low ^= low << distance) {
      const uint32_t other = Arch::shuffle_xor(bits, distance);
      bits = (Arch::lane() & distance) != 0 ? (bits & ~low) | (other >> distance & low)
                                            : (bits & low) | (other & low) << distance;
    }
    return bits;
  }

  uint64_t rows_[rows_per_lane];
  uint8_t summary_;
};

}  // namespace regard::gpu
