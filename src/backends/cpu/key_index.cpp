#include "backends/cpu/key_index.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cpu/block_search.hpp"

namespace regard::cpu {
namespace {

constexpr int32_t bucket_keys = std::gcd(prefill_block_keys, backward_block_keys);

// For fewer queries, looking at every block costs less than sorting the keys.
constexpr int32_t least_queries = 256;

bool is_key_mask(const View& mask) { return mask.given() && mask.row_stride == 0; }
bool is_query_mask(const View& mask) { return mask.given() && mask.column_stride == 0; }

// Only the first of these heads, where the view is the same for each.
Interval distinct_heads(const View& view, Interval heads) {
  return view.head_stride == 0 ? Interval{heads.begin, heads.begin + 1} : heads;
}

// Whether the mask shows this pair to any of these heads.
bool shows(const View& mask, int32_t batch, Interval heads, int32_t i, int32_t j) {
  heads = distinct_heads(mask, heads);
  for (int32_t head = heads.begin; head < heads.end; ++head) {
    if (mask.flag(mask.offset(batch, head, i, j))) return true;
  }
  return false;
}

// In any other call, keys inside a query's interval are hidden only by a full mask, which is read anyway.
bool needs_index(const Problem& problem) {
  if (problem.blocks.given()) return false;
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

// Calls `visit` with each row of a block-sparse mask that these queries have, and returns their number.
template <class Visit>
int64_t for_each_block_row(const Problem& problem, int32_t batch, const Panel& rows, Visit visit) {
  const Interval heads = distinct_heads(problem.blocks.indices, rows.heads);
  const Interval query_blocks = rows.queries.tiles_touched(sparse_block_tokens);
  for (int32_t head = heads.begin; head < heads.end; ++head) {
    for (int32_t n = query_blocks.begin; n < query_blocks.end; ++n) visit(BlockRow(problem, batch, head, n));
  }
  return int64_t{heads.size()} * query_blocks.size();
}

}  // namespace

Interval keys_seen(const Problem& problem, const Entry& entry, Interval queries) {
  if (queries.empty()) return {};
  if (!problem.segmented()) return entry.sequence.keys_seen(problem.band).of_any(queries);
  Interval seen;
  for (int32_t i = queries.begin; i < queries.end; ++i) seen = hull(seen, entry.query_tokens[i].sees);
  return seen;
}

int32_t keys_visited(const Problem& problem, const Entry& entry, Interval queries) {
  const Interval seen = keys_seen(problem, entry, queries);
  if (!problem.blocks.given() || seen.empty()) return seen.size();
  int64_t listed = 0;
  const int64_t rows =
      for_each_block_row(problem, entry.batch, {{0, problem.heads}, queries}, [&](const BlockRow& row) {
        listed += entries_in(problem, row, seen.tiles_touched(sparse_block_tokens)).size();
      });
  return static_cast<int32_t>(lesser<int64_t>(ceil_div(listed * sparse_block_tokens, rows), seen.size()));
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

std::vector<int32_t> KeyIndex::numbers_indexed(const Panel& rows, Interval numbers,
                                               int32_t block_keys) const {
  std::vector<int32_t> found;
  std::vector<bool> is_found(numbers.size());
  for (const Positions& seen : positions_seen(rows)) {
    const auto lies_before = [&](const Bucket& bucket) {
      return std::pair(bucket.positions.segment, bucket.positions.last) < std::pair(seen.segment, seen.first);
    };
    for (auto bucket = std::ranges::partition_point(buckets_, lies_before);
         bucket != buckets_.end() && bucket->positions.segment == seen.segment &&
         bucket->positions.first <= seen.last;
         ++bucket) {
      const int32_t n = bucket->key / block_keys;
      if (!numbers.contains(n) || is_found[n - numbers.begin]) continue;
      is_found[n - numbers.begin] = true;
      found.push_back(n);
    }
  }
  return found;
}

std::vector<int32_t> KeyIndex::numbers_listed(const Panel& rows, Interval numbers) const {
  std::vector<int32_t> found;
  for_each_block_row(problem_, entry_.batch, rows, [&](const BlockRow& row) {
    const Interval entries = entries_in(problem_, row, numbers);
    for (int32_t n = entries.begin; n < entries.end; ++n) found.push_back(row.block(n));
  });
  return found;
}

std::vector<Interval> KeyIndex::blocks_seen(const Panel& rows, Interval keys, int32_t block_keys) const {
  std::vector<Interval> blocks;
  const Interval numbers = (keys_seen(problem_, entry_, rows.queries) & keys).tiles_touched(block_keys);
  if (numbers.empty() || (!indexed_ && !problem_.blocks.given())) {
    blocks.reserve(numbers.size());
    for (int32_t n = numbers.begin; n < numbers.end; ++n) blocks.push_back(part_of(keys, block_keys, n));
    return blocks;
  }
  std::vector<int32_t> found =
      indexed_ ? numbers_indexed(rows, numbers, block_keys) : numbers_listed(rows, numbers);
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  blocks.reserve(found.size());
  for (const int32_t n : found) blocks.push_back(part_of(keys, block_keys, n));
  return blocks;
}

}  // namespace regard::cpu
