// The kernels behind summary.hpp. In each, a wave takes one block.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/small_kernel.hpp"
#include "backends/gpu/visibility.hpp"

namespace regard::gpu {

struct MaskParams {
  View mask;
  Shape shape;  // 1 along the axes on which the mask does not vary
  Shape blocks;
  VisibilitySummary summary;
};

template <class Arch>
struct PackMask : SmallKernel {
  using Params = MaskParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    if (task >= count_of(params.blocks)) return;
    const Shape at = coordinates_in(params.blocks, task);
    const int32_t first_query = at.rows * block_tokens;
    const int32_t first_key = at.columns * block_tokens;
    const int keys =
        params.shape.columns == 1 ? block_tokens : lesser(params.shape.columns - first_key, block_tokens);

    uint64_t rows[rows_per_lane];
    bool visible = false;
    bool hidden = false;
    REGARD_UNROLL
    for (int n = 0; n < rows_per_lane; ++n) {
      const int32_t query = lesser(first_query + n * Arch::wave_size + Arch::lane(), params.shape.rows - 1);
      rows[n] = read_bits(params.mask.at<uint8_t>(params.mask.offset(at.batch, at.heads, query, first_key)),
                          params.mask.column_stride, keys);
      visible |= rows[n] != 0;
      hidden |= rows[n] != ~uint64_t{0} >> (block_tokens - keys);
    }
    const View& blocks = params.summary.mask_blocks;
    const int found = (Arch::any(visible) ? some_visible : 0) | (Arch::any(hidden) ? some_hidden : 0);
    if (Arch::lane() == 0)
      Arch::store(blocks.at<uint8_t>(blocks.offset(at.batch, at.heads, at.rows, at.columns)),
                  static_cast<uint8_t>(found));

    const auto store = [&](const View& bits, int32_t other, int32_t own, uint32_t word) {
      Arch::store(bits.at<uint32_t>(bits.offset(at.batch, at.heads, other / word_bits, own)), word);
    };
    REGARD_UNROLL
    for (int n = 0; n < 2 * rows_per_lane; ++n) {
      const int32_t query = first_query + n / 2 * Arch::wave_size + Arch::lane();
      const int32_t key = first_key + n % 2 * word_bits;
      const auto word = static_cast<uint32_t>(rows[n / 2] >> n % 2 * word_bits);
      if (params.summary.mask_bits_by_query.given())
        store(params.summary.mask_bits_by_query, key, query, word);
      if (params.summary.mask_bits_by_key.given())
        store(params.summary.mask_bits_by_key, query, key + Arch::lane() % word_bits, transposed(word));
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

  // Of each 32 lanes, lane r gives row r of a square of bits, and gets column r.
  REGARD_DEVICE static uint32_t transposed(uint32_t bits) {
    uint32_t low = 0x0000FFFFU;
    for (int distance = word_bits / 2; distance > 0; distance /= 2, low ^= low << distance) {
      const uint32_t other = Arch::shuffle_xor(bits, distance);
      bits = (Arch::lane() & distance) != 0 ? (bits & ~low) | (other >> distance & low)
                                            : (bits & low) | (other & low) << distance;
    }
    return bits;
  }
};

struct SegmentBlockParams {
  const SegmentToken* tokens = nullptr;
  int32_t length = 0;
  int64_t count = 0;
  SegmentBlock* blocks = nullptr;
};

template <class Arch>
struct BoundSegments : SmallKernel {
  using Params = SegmentBlockParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    if (task >= params.count) return;
    const int32_t per_entry = ceil_div(params.length, block_tokens);
    const SegmentToken* tokens = params.tokens + task / per_entry * params.length;
    const auto token = [&](int in_block) {
      return Arch::load(tokens +
                        lesser<int64_t>(task % per_entry * block_tokens + in_block, params.length - 1));
    };
    const SegmentToken a = token(Arch::lane());
    const SegmentToken b = token(block_tokens - 1 - Arch::lane());
    const auto least = [](int32_t x, int32_t y) { return arch::reduce<Arch>(lesser(x, y), arch::Least{}); };
    const auto greatest = [](int32_t x, int32_t y) {
      return arch::reduce<Arch>(greater(x, y), arch::Greatest{});
    };
    const SegmentBlock bounds{least(a.segment, b.segment), greatest(a.segment, b.segment),
                              least(a.position, b.position), greatest(a.position, b.position)};
    if (Arch::lane() == 0) Arch::store(params.blocks + task, bounds);
  }
};

}  // namespace regard::gpu
