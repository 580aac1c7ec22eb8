// Finds the blocks of keys that some queries may see, in a time that does not grow with the other keys.
#pragma once

#include <vector>

#include "backends/cpu/tasks.hpp"

namespace regard::cpu {

// From the first to the last key that some of these queries may see.
Interval keys_seen(const Problem& problem, const Entry& entry, Interval queries);

// About how many of those keys each of them meets, which under a block-sparse mask may be few.
int32_t keys_visited(const Problem& problem, const Entry& entry, Interval queries);

// The keys of one entry, sorted by segment and position, less padding and those that a key mask hides.
// What a query sees is then one range of them, however the segments lie in the row. A block-sparse mask
// is an index already, and takes this one's place.
class KeyIndex {
 public:
  KeyIndex(const Problem& problem, const Entry& entry);

  // The blocks of `block_keys` keys that these rows may see, cut to `keys` and in rising order.
  std::vector<Interval> blocks_seen(const Panel& rows, Interval keys, int32_t block_keys) const;

 private:
  // Positions from `first` to `last` of one segment.
  struct Positions {
    int32_t segment;
    int64_t first, last;

    auto operator<=>(const Positions&) const = default;
  };

  // Keys that follow each other in the sorted order, and lie in the same block as `key` at any block size.
  struct Bucket {
    Positions positions;
    int32_t key;
  };

  std::vector<Positions> positions_seen(const Panel& rows) const;
  // Which of the blocks with these numbers to visit, in any order and with repeats.
  std::vector<int32_t> numbers_indexed(const Panel& rows, Interval numbers, int32_t block_keys) const;
  std::vector<int32_t> numbers_listed(const Panel& rows, Interval numbers) const;

  const Problem& problem_;
  const Entry& entry_;
  bool indexed_;
  std::vector<Bucket> buckets_;
};

}  // namespace regard::cpu
