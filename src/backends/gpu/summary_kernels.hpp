// The kernels behind summary.hpp. In each, a wave takes one block.
#pragma once

#include "backends/gpu/mask_square.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu {

struct MaskParams {
  View mask;
  Shape shape;  // 1 along the axes on which the mask does not vary
  Shape blocks;
  VisibilitySummary summary;
};

// Summarises a 64x64 block of the mask, and stores its bits where they are wanted.
template <class Arch>
struct PackMask : SmallKernel {
  using Params = MaskParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    if (task >= count_of(params.blocks)) return;
    const Shape at = coordinates_in(params.blocks, task);
    const int32_t first_query = at.rows * block_tokens;
    const int32_t first_key = at.columns * block_tokens;
    const int32_t keys = params.shape.columns == 1 ? block_tokens : params.shape.columns;

    const MaskSquare<Arch> square(params.mask, params.shape.rows, keys,
                                  {at.batch, at.heads, first_query, first_key});
    const View& blocks = params.summary.mask_blocks;
    if (Arch::lane() == 0)
      Arch::store(blocks.at<uint8_t>(blocks.offset(at.batch, at.heads, at.rows, at.columns)),
                  square.summary());

    const auto store = [&](const View& bits, Role role, int32_t first_other, int32_t first_own) {
      if (!bits.given()) return;
      square.for_each_word(role, [&](int other, int own, uint32_t word) {
        const int64_t offset = bits.offset(at.batch, at.heads, (first_other + other) / 32, first_own + own);
        Arch::store(bits.at<uint32_t>(offset), word);
      });
    };
    store(params.summary.mask_bits_by_query, Role::query, first_key, first_query);
    store(params.summary.mask_bits_by_key, Role::key, first_query, first_key);
  }
};

struct SegmentBlockParams {
  const SegmentToken* tokens = nullptr;
  int32_t length = 0;
  int64_t count = 0;
  SegmentBlock* blocks = nullptr;
};

// Finds the range of the segments and of the positions in a block of tokens.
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
