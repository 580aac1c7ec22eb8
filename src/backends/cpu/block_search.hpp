// Finds blocks of keys in a row of a block-sparse mask, whose lists have been checked.
#pragma once

#include "semantics/blocks.hpp"

namespace regard::cpu {

// The first entry whose block is not before `key_block`, by binary search.
REGARD_INLINE int32_t first_entry_from(const Problem& problem, const BlockRow& row, int32_t key_block) {
  Interval left{0, problem.blocks.width};
  while (!left.empty()) {
    const int32_t middle = left.begin + left.size() / 2;
    const int64_t block = row.given_block(middle);
    left = block >= 0 && block < key_block ? Interval{middle + 1, left.end} : Interval{left.begin, middle};
  }
  return left.begin;
}

REGARD_INLINE Interval entries_in(const Problem& problem, const BlockRow& row, Interval key_blocks) {
  return {first_entry_from(problem, row, key_blocks.begin), first_entry_from(problem, row, key_blocks.end)};
}

}  // namespace regard::cpu
