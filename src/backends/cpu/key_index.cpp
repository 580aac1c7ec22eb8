#include "backends/cpu/key_index.hpp"

#include <algorithm>
#include <numeric>

namespace regard::cpu {
namespace {

constexpr int32_t bucket_keys = std::gcd(prefill_block_keys, backward_block_keys);

// For fewer queries, looking at every block costs less than sorting the keys.
constexpr int32_t least_queries = 256;

bool is_key_mask(const View& mask) { return mask.given() && mask.row_stride == 0; }
bool is_query_mask(const View& mask) { return mask.given() && mask.column_stride == 0; }

// Whether the mask shows this pair to any of these heads.
bool shows(const View& mask, int32_t batch, Interval heads, int32_t i, int32_t j) {
  const int32_t end = mask.head_stride == 0 ? heads.begin + 1 : heads.end;
  for (int32_t head = heads.begin; head < end; ++head) {
    if (mask.flag(mask.offset(batch, head, i, j))) return true;
  }
  return false;
}

// Otherwise only a full mask, which has to be read anyway, hides keys inside a query's interval.
bool needs_index(const Problem& problem) {
  return (problem.segmented() && !problem.segments_are_runs()) || is_key_mask(problem.mask) ||
         is_query_mask(problem.mask);
}

struct Key {
  int32_t segment, position, index;

  auto operator<=>(const Key&) const = default;
};

std::vector<Key> sorted_keys(const Problem& problem, const Entry& entry) {
  std::vector<Key> keys;
  keys.reserve(entry.keys());
  for (int32_t j = 0; j < entry.keys(); ++j) {
    const Key key =
        problem.segmented() ? Key{entry.key_segments[j], entry.key_positions[j], j} : Key{0, j, j};
    const bool hidden =
        is_key_mask(problem.mask) && !shows(problem.mask, entry.batch, {0, problem.heads}, 0, j);
    if (key.segment != SegmentToken::padding && !hidden) keys.push_back(key);
  }
  if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
  return keys;
}

}  // namespace

Interval keys_seen(const Problem& problem, const Entry& entry, Interval queries) {
  if (queries.empty()) return {};
  if (!problem.segmented()) return entry.sequence.keys_seen(problem.band).of_any(queries);
  Interval seen;
  for (int32_t i = queries.begin; i < queries.end; ++i) seen = hull(seen, entry.query_tokens[i].sees);
  return seen;
}

KeyIndex::KeyIndex(const Problem& problem, const Entry& entry)
    : problem_(problem), entry_(entry), indexed_(entry.queries() >= least_queries && needs_index(problem)) {
  if (!indexed_) return;
  for (const Key& key : sorted_keys(problem, entry)) {
    if (buckets_.empty() || buckets_.back().positions.segment != key.segment ||
        buckets_.back().key / bucket_keys != key.index / bucket_keys) {
      buckets_.push_back({{key.segment, key.position}, key.index});
    }
    buckets_.back().positions.last = key.position;
  }
}

// Sorted, and with those that overlap joined, so that no key is looked at twice.
std::vector<KeyIndex::Positions> KeyIndex::positions_seen(const Panel& rows) const {
  const auto append = [](std::vector<Positions>& list, const Positions& next) {
    if (list.empty() || list.back().segment != next.segment || next.first < list.back().first ||
        next.first > list.back().last + 1) {
      list.push_back(next);
    }
    list.back().last = greater(list.back().last, next.last);
  };
  std::vector<Positions> by_query;
  for (int32_t i = rows.queries.begin; i < rows.queries.end; ++i) {
    if (is_query_mask(problem_.mask) && !shows(problem_.mask, entry_.batch, rows.heads, i, 0)) continue;
    const SegmentToken query = entry_.query(problem_.band, i);
    append(by_query,
           {query.segment, query.position - problem_.band.left, query.position + problem_.band.right});
  }
  std::ranges::sort(by_query);
  std::vector<Positions> joined;
  for (const Positions& positions : by_query) append(joined, positions);
  return joined;
}

std::vector<Interval> KeyIndex::blocks_seen(const Panel& rows, Interval keys, int32_t block_keys) const {
  std::vector<Interval> blocks;
  const Interval numbers = (keys_seen(problem_, entry_, rows.queries) & keys).tiles_touched(block_keys);
  if (!indexed_) {
    blocks.reserve(numbers.size());
    for (int32_t n = numbers.begin; n < numbers.end; ++n) blocks.push_back(part_of(keys, block_keys, n));
  } else if (!numbers.empty()) {
    std::vector<bool> listed(numbers.size());
    for (const Positions& seen : positions_seen(rows)) {
      const auto lies_before = [&](const Bucket& bucket) {
        return std::pair(bucket.positions.segment, bucket.positions.last) <
               std::pair(seen.segment, seen.first);
      };
      for (auto bucket = std::ranges::partition_point(buckets_, lies_before);
           bucket != buckets_.end() && bucket->positions.segment == seen.segment &&
           bucket->positions.first <= seen.last;
           ++bucket) {
        const int32_t n = bucket->key / block_keys;
        if (!numbers.contains(n) || listed[n - numbers.begin]) continue;
        listed[n - numbers.begin] = true;
        blocks.push_back(part_of(keys, block_keys, n));
      }
    }
    std::ranges::sort(blocks, {}, &Interval::begin);
  }
  return blocks;
}

}  // namespace regard::cpu
