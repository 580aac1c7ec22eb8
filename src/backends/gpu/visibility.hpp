// What kernels are told of a call's mask and segments. summary.hpp makes it.
#pragma once

#include "backends/gpu/block_lists.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

inline constexpr int block_tokens = 64;

// Flags for what a block of queries sees of a block of keys. A partly visible block has both.
inline constexpr uint8_t some_visible = 1;
inline constexpr uint8_t some_hidden = 2;

struct alignas(16) SegmentBlock {
  int32_t least_segment, greatest_segment, least_position, greatest_position;
};

// One side's segments.
struct Segments {
  const SegmentToken* tokens = nullptr;  // [batch][max_length]
  const SegmentBlock* blocks = nullptr;  // [batch][blocks in max_length]; only where ids need not be runs
};

struct VisibilitySummary {
  View mask_blocks;  // a byte for each block of queries and block of keys
  // A word for each 32 tokens of the other side (the rows) and each own token (the columns).
  View mask_bits_by_query, mask_bits_by_key;
  Segments queries, keys;
  BlockLists lists_by_query, lists_by_key;  // of a block-sparse mask; the second only if it was wanted

  // Whether there are summaries to `survey`. If not, each token's interval says all that it sees.
  REGARD_INLINE bool has_blocks() const { return mask_blocks.given() || queries.blocks != nullptr; }

  // The flags of a pair of blocks, by the mask and the segments together.
  REGARD_INLINE uint32_t survey(const Problem& problem, int32_t batch, int32_t head, int32_t query_block,
                                int32_t key_block) const {
    uint32_t by_mask = some_visible;
    uint32_t by_segments = some_visible;
    if (mask_blocks.given())
      by_mask = *mask_blocks.at<uint8_t>(mask_blocks.offset(batch, head, query_block, key_block));
    if (queries.blocks != nullptr) {
      const auto fetch = [&](const Segments& segments, const Side& side, int32_t block) {
        return segments.blocks[int64_t{batch} * ceil_div(side.max_length, block_tokens) + block];
      };
      by_segments = compare(fetch(queries, problem.queries, query_block),
                            fetch(keys, problem.keys, key_block), problem.band);
    }
    return (by_mask & by_segments & some_visible) | ((by_mask | by_segments) & some_hidden);
  }

 private:
  REGARD_INLINE static uint32_t compare(SegmentBlock query, SegmentBlock key, Band band) {
    const int64_t least = int64_t{key.least_position} - query.greatest_position;
    const int64_t greatest = int64_t{key.greatest_position} - query.least_position;
    if (query.greatest_segment < key.least_segment || key.greatest_segment < query.least_segment ||
        greatest < -band.left || least > band.right) {
      return some_hidden;
    }
    const bool one_segment =
        query.least_segment == key.greatest_segment && query.greatest_segment == key.least_segment;
    return one_segment && band.contains(least) && band.contains(greatest) ? some_visible
                                                                          : some_visible | some_hidden;
  }
};

}  // namespace regard::gpu
