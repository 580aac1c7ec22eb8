// A row of a block-sparse mask. Whatever the lists hold, each block and each mask named here exists.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

// The blocks that hold a side's longest sequence.
REGARD_INLINE int32_t blocks_of(const Side& side) { return ceil_div(side.max_length, sparse_block_tokens); }

class BlockRow {
 public:
  static constexpr int32_t none = -1;

  // For query_block < problem.blocks.rows.
  REGARD_INLINE BlockRow(const Problem& problem, int32_t batch, int32_t head, int32_t query_block)
      : blocks_(problem.blocks),
        key_blocks_(blocks_of(problem.keys)),
        first_block_(blocks_.indices.offset(batch, head, query_block)),
        first_mask_(blocks_.mask_indices.offset(batch, head, query_block)) {}

  // As the caller gave them, for entry < problem.blocks.width.
  REGARD_INLINE int64_t given_block(int32_t entry) const {
    return blocks_.indices.index(first_block_ + entry * blocks_.indices.column_stride);
  }
  REGARD_INLINE int64_t given_mask(int32_t entry) const {
    const View& indices = blocks_.mask_indices;
    return indices.given() ? indices.index(first_mask_ + entry * indices.column_stride) : none;
  }

  // Whether an entry is not negative, and above the one before it, which is not negative either.
  REGARD_INLINE bool rises(int32_t entry) const {
    if (entry == 0) return given_block(0) >= 0;
    return given_block(entry - 1) >= 0 && given_block(entry) > given_block(entry - 1);
  }

  // The row ends at the first entry for which this is false.
  REGARD_INLINE bool lists(int32_t entry) const {
    return entry < blocks_.width && rises(entry) && given_block(entry) < key_blocks_;
  }

  // For an entry before the end. A block may lie beyond its sequence's keys, and a whole one has the mask
  // `none`.
  REGARD_INLINE int32_t block(int32_t entry) const { return static_cast<int32_t>(given_block(entry)); }
  REGARD_INLINE int32_t mask(int32_t entry) const {
    return static_cast<int32_t>(clamped<int64_t>(given_mask(entry), none, blocks_.mask_count - 1));
  }

  // For a query and a key of the sequence that lie in a listed block.
  REGARD_INLINE bool hides(int32_t mask, int32_t query, int32_t key) const {
    const View& masks = blocks_.masks;
    return mask != none &&
           !masks.flag(masks.offset(0, mask, query % sparse_block_tokens, key % sparse_block_tokens));
  }

 private:
  const BlockSparsity& blocks_;
  int32_t key_blocks_;
  int64_t first_block_, first_mask_;
};

}  // namespace regard
