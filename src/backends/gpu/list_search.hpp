#pragma once

#include "backends/gpu/block_lists.hpp"

namespace regard::gpu {

// The first of a row's entries that names this block or a later one, or else the row's end.
template <class Arch>
REGARD_DEVICE int32_t first_entry_from(const ListedBlock* entries, Interval row, int32_t block) {
  if (row.empty()) return row.end;
  // The blocks in a row are strictly increasing, so its first and last entries bound the search. In a row
  // with no gaps they give the answer.
  const int32_t after_first = block - Arch::load(&entries[row.begin].other);
  const int32_t before_last = Arch::load(&entries[row.end - 1].other) - block;
  int32_t low = row.end - clamped(before_last + 1, 0, row.size());
  int32_t high = row.begin + clamped(after_first, 0, row.size());
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    if (Arch::load(&entries[middle].other) < block) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace regard::gpu
