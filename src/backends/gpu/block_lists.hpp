// A block-sparse mask in the form that kernels walk, like the rows of a CSR matrix. There is one for kernels
// that own queries, and its transpose for those that own keys. `summarise_visibility` makes them.
#pragma once

#include "semantics/problem.hpp"

namespace regard::gpu {

// A block of the other side that an own block sees.
struct alignas(8) ListedBlock {
  int32_t other;
  int32_t mask;  // an index in `BlockLists::masks`, or -1 if the whole block is visible
};

// One of the caller's masks, in bits.
struct alignas(16) PackedBlockMask {
  uint32_t words[sparse_block_tokens / 32][sparse_block_tokens];  // [other token / 32][own token]
  uint8_t quarters[2][2];  // `some_visible` and `some_hidden`, by [own token / 64][other token / 64]
};

// Even if the caller's lists are bad, each entry names a block and a mask that exist, and each row is sorted.
struct BlockLists {
  const Interval* rows = nullptr;  // of `entries`, for each batch entry, query head and own block
  int64_t batch_stride = 0, head_stride = 0;
  const ListedBlock* entries = nullptr;
  const PackedBlockMask* masks = nullptr;

  REGARD_INLINE const Interval* row(int32_t batch, int32_t head, int32_t own_block) const {
    return rows + batch * batch_stride + head * head_stride + own_block;
  }
};

}  // namespace regard::gpu
