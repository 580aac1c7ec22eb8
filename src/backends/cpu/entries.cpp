#include "backends/cpu/entries.hpp"

#include <cstring>

#include "semantics/resolve_segments.hpp"

namespace regard::cpu {
namespace {

void fill_rows(const View& view, int32_t batch, int32_t heads, Interval rows, int32_t columns, float value) {
  const int64_t size = size_of(view.dtype);
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    for (int32_t head = 0; head < heads; ++head) {
      const int64_t first = view.offset(batch, head, row);
      if (value == 0 && view.column_stride == 1) {
        std::memset(view.at<std::byte>(first * size), 0, columns * size);
      } else {
        for (int32_t n = 0; n < columns; ++n) view.store(first + n * view.column_stride, value);
      }
    }
  }
}

}  // namespace

Entries::Entries(const Problem& problem) {
  if (problem.heads == 0 || problem.queries.capacity == 0) return;
  int64_t total_keys = 0;
  entries_.reserve(problem.batch);
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const Entry& entry = entries_.emplace_back(Entry{batch, sequence_of(problem, batch), total_queries_});
    total_queries_ += entry.queries();
    total_keys += entry.keys();
  }
  if (problem.segmented()) resolve_all_segments(problem, total_keys);
  indices_.reserve(problem.batch);
  for (const Entry& entry : entries_) {
    indices_.emplace_back(problem, entry);
    work_ += problem.kv_heads * work_of_head(problem, entry);
  }
}

void Entries::resolve_all_segments(const Problem& problem, int64_t total_keys) {
  query_tokens_.resize(total_queries_);
  key_segments_.resize(total_keys + line_floats);
  key_positions_.resize(total_keys + line_floats);
  std::vector<SegmentToken> keys;
  int64_t keys_before = 0;
  for (Entry& entry : entries_) {
    const std::span queries = std::span(query_tokens_).subspan(entry.queries_before, entry.queries());
    keys.resize(entry.keys());
    resolve_segments(problem, entry.batch, queries, keys);
    entry.query_tokens = queries.data();
    entry.key_segments = &key_segments_[keys_before];
    entry.key_positions = &key_positions_[keys_before];
    for (const SegmentToken& key : keys) {
      key_segments_[keys_before] = key.segment;
      key_positions_[keys_before++] = key.position;
    }
  }
}

double work_of_head(const Problem& problem, const Entry& entry) {
  // Reading a key or writing a query takes as long as this many pairs.
  constexpr int pairs_per_token = 16;
  constexpr int step = 256;
  double pairs = 0;
  for (int32_t part = 0; part < ceil_div(entry.queries(), step); ++part) {
    const Interval queries = part_of({0, entry.queries()}, step, part);
    const double rows = static_cast<double>(queries.size()) * problem.group;
    const double keys = keys_visited(problem, entry, queries);
    pairs += rows * keys + pairs_per_token * (rows + keys);
  }
  return pairs * (problem.dim + problem.dim_v);
}

void fill(const View& view, Shape shape, float value) {
  if (!view.given() || shape.heads == 0 || shape.rows == 0 || shape.columns == 0) return;
  for (int32_t batch = 0; batch < shape.batch; ++batch) {
    fill_rows(view, batch, shape.heads, {0, shape.rows}, shape.columns, value);
  }
}

void fill_padding(const Threads& threads, const Problem& problem, const Side& side, const View& view,
                  int32_t heads, int32_t columns, float value) {
  if (!view.given() || !side.ragged() || heads == 0 || side.capacity == 0) return;
  if (side.packed()) {
    const Interval covered = covered_rows(side, problem.batch);
    fill_rows(view, 0, heads, {0, covered.begin}, columns, value);
    fill_rows(view, 0, heads, {covered.end, side.capacity}, columns, value);
  }
  if (!side.lengths.given()) return;
  threads.for_each(problem.batch, [&](int64_t index) {
    const auto batch = static_cast<int32_t>(index);
    const Span span = span_of(side, batch);
    fill_rows(view, batch, heads, {span.first_row + span.length, span.first_row + span.room}, columns, value);
  });
}

}  // namespace regard::cpu
