// Reads one row of a block-sparse mask. Bad values end the row or are clamped, so that `block` and `mask`
// never lead outside a tensor.
#pragma once

#include "semantics/problem.hpp"

namespace regard {

// How many blocks cover a side's longest sequence.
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

  // An entry's values as the caller gave them, unchecked. Needs entry < problem.blocks.width.
  REGARD_INLINE int64_t given_block(int32_t entry) const {
    return blocks_.indices.index(first_block_ + entry * blocks_.indices.column_stride);
  }
  REGARD_INLINE int64_t given_mask(int32_t entry) const {
    const View& indices = blocks_.mask_indices;
    return indices.given() ? indices.index(first_mask_ + entry * indices.column_stride) : none;
  }

  // Whether an entry's block is not negative, and follows a lower block or begins the row.
  REGARD_INLINE bool rises(int32_t entry) const {
    if (entry == 0) return given_block(0) >= 0;
    return given_block(entry - 1) >= 0 && given_block(entry) > given_block(entry - 1);
  }

  // The row ends at the first entry for which this is false.
  REGARD_INLINE bool lists(int32_t entry) const {
    return entry < blocks_.width && rises(entry) && given_block(entry) < key_blocks_;
  }

  // The block and the mask of an entry before the row's end. The block may lie beyond its sequence's keys.
  // A block that is wholly visible has the mask `none`.
  REGARD_INLINE int32_t block(int32_t entry) const { return static_cast<int32_t>(given_block(entry)); }
  REGARD_INLINE int32_t mask(int32_t entry) const {
    return static_cast<int32_t>(clamped<int64_t>(given_mask(entry), none, blocks_.mask_count - 1));
  }

  // Whether a listed block's mask hides this key from this query. Both count within the sequence.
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
