// A square of a boolean mask, `block_tokens` on a side, as the bits that one wave holds.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

template <class Arch>
class MaskSquare {
 public:
  // `first` is the square's corner in a mask of `queries` rows and `keys` columns. Rows past the mask's end
  // repeat its last, and columns past it are 0.
  REGARD_DEVICE MaskSquare(const View& mask, int32_t queries, int32_t keys, const Shape& first) {
    const Bytes bytes{mask.at<uint8_t>(mask.offset(first.batch, first.heads)), mask.row_stride,
                      mask.column_stride, queries, keys};
    const int count = lesser(keys - first.columns, block_tokens);
    if (!bytes.has_chunks_around(first)) {
      read_singly(bytes, first, count);
    } else {
      read_chunks(bytes, first);
      if (!bytes.aligned()) realign(bytes, first);
    }
    const uint64_t present = ~uint64_t{0} >> (block_tokens - count);
    bool visible = false;
    bool hidden = false;
    REGARD_UNROLL
    for (uint64_t& row : rows_) {
      row &= present;
      visible |= row != 0;
      hidden |= row != present;
    }
    summary_ = (Arch::any(visible) ? some_visible : 0) | (Arch::any(hidden) ? some_hidden : 0);
  }

  REGARD_DEVICE uint8_t summary() const { return summary_; }

  // Calls store(the first of 32 tokens of the other side, an own token, their bits), counted in the square.
  template <class Store>
  REGARD_DEVICE void for_each_word(Role own, Store store) const {
    REGARD_UNROLL
    for (int n = 0; n < 2 * rows_per_lane; ++n) {
      const int query = row_of_lane(n / 2);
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
  static constexpr int chunk_keys = arch::Chunk::bytes;
  static constexpr int row_chunks = block_tokens / chunk_keys;

  // The mask of one batch entry and head.
  struct Bytes {
    const uint8_t* start;
    int64_t row_stride, column_stride;
    int32_t rows, columns;

    REGARD_DEVICE const uint8_t* at(int32_t row, int32_t column) const {
      return start + lesser(row, rows - 1) * row_stride + column * column_stride;
    }

    REGARD_DEVICE bool aligned() const { return skew_of(start) == 0 && row_stride % chunk_keys == 0; }

    // Whether all the aligned chunks that a square's rows touch lie between the mask's first and last bytes.
    REGARD_DEVICE bool has_chunks_around(const Shape& first) const {
      const int margin = aligned() ? 0 : chunk_keys;
      return column_stride == 1 && row_stride >= 0 && at(first.rows, first.columns) - start >= margin &&
             at(rows, columns) - at(first.rows + block_tokens - 1, first.columns) >= block_tokens + margin;
    }
  };

  REGARD_DEVICE static int row_of_lane(int n) { return n * Arch::wave_size + Arch::lane(); }
  REGARD_DEVICE static int skew_of(const uint8_t* row) {
    return reinterpret_cast<uintptr_t>(row) % chunk_keys;
  }

  // The nth aligned chunk that a row touches, with a bit for each byte that is not 0.
  REGARD_DEVICE static uint32_t read_chunk(const uint8_t* row, int n) {
    const arch::Chunk chunk = Arch::load(reinterpret_cast<const arch::Chunk*>(row - skew_of(row)) + n);
    const auto top_bits = [](uint32_t word) {
      return (((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U;
    };
    const auto eight = [&](int first) {
      return (top_bits(chunk.word[first]) / 16 + top_bits(chunk.word[first + 1])) * 0x00204081U >> 24;
    };
    return eight(0) + eight(2) * 256;
  }

  // Four neighbouring lanes read each of their four rows together, so that the wave's loads coalesce.
  REGARD_DEVICE void read_chunks(const Bytes& bytes, const Shape& first) {
    const int mine = Arch::lane() % row_chunks;
    REGARD_UNROLL
    for (int n = 0; n < rows_per_lane * row_chunks; ++n) {
      const int nth = n / row_chunks;
      const int turn = n % row_chunks;
      const int row = row_of_lane(nth) - mine + turn;
      uint32_t word = read_chunk(bytes.at(first.rows + row, first.columns), mine) << mine % 2 * chunk_keys;
      word |= Arch::shuffle_xor(word, 1);
      const uint32_t other = Arch::shuffle_xor(word, 2);
      if (turn == mine)
        rows_[nth] = turn < 2 ? uint64_t{other} << word_bits | word : uint64_t{word} << word_bits | other;
    }
  }

  // For rows that start within a chunk: drops the bits before each, and takes its last from one more chunk.
  REGARD_DEVICE void realign(const Bytes& bytes, const Shape& first) {
    REGARD_UNROLL
    for (int n = 0; n < rows_per_lane; ++n) {
      const uint8_t* row = bytes.at(first.rows + row_of_lane(n), first.columns);
      const uint64_t last = read_chunk(row, row_chunks);
      rows_[n] = rows_[n] >> skew_of(row) | last << 1 << (block_tokens - 1 - skew_of(row));
    }
  }

  REGARD_DEVICE void read_singly(const Bytes& bytes, const Shape& first, int count) {
    REGARD_UNROLL
    for (int n = 0; n < rows_per_lane; ++n) {
      const uint8_t* row = bytes.at(first.rows + row_of_lane(n), first.columns);
      REGARD_NO_UNROLL
      for (int done = 0; done < count; done += chunk_keys) {
        uint32_t bits = 0;
        REGARD_UNROLL
        for (int key = 0; key < chunk_keys; ++key)
          bits |= uint32_t{Arch::load(row + lesser(done + key, count - 1) * bytes.column_stride) != 0} << key;
        rows_[n] |= uint64_t{bits} << done;
      }
    }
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

  uint64_t rows_[rows_per_lane] = {};
  uint8_t summary_;
};

}  // namespace regard::gpu
