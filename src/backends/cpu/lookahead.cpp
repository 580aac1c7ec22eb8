#include "backends/cpu/lookahead.hpp"

#include <cstddef>

namespace regard::cpu {
namespace {

// More than this of one tensor would leave the caches again before its use.
constexpr int64_t most_bytes = 1 << 20;

// A box of heads by rows by columns, from the element at `first` on, in the order of its addresses.
void expect_box(Prefetcher& ahead, const View& view, int64_t first, int64_t heads, int64_t rows,
                int64_t columns) {
  if (!view.given() || view.column_stride != 1) return;
  const int64_t size = size_of(view.dtype);
  if (view.head_stride == 0) heads = 1;
  if (heads * rows > most_bytes / greater<int64_t>(columns * size, 1)) return;
  if (view.head_stride == columns) {
    columns *= heads;
    heads = 1;
  }
  for (int64_t head = heads - 1; head >= 0; --head) {
    ahead.expect(view.at<std::byte>((first + head * view.head_stride) * size), columns * size, rows,
                 view.row_stride * size);
  }
}

}  // namespace

void expect_queries(Prefetcher& ahead, const Entry& entry, const View& view, int32_t columns,
                    const Panel& rows) {
  expect_box(ahead, view, entry.query_offset(view, rows.heads.begin, rows.queries.begin), rows.heads.size(),
             rows.queries.size(), columns);
}

void expect_keys(Prefetcher& ahead, const Problem& problem, const Entry& entry, const View& view,
                 int32_t columns, Interval kv_heads, Interval keys) {
  const int32_t page_size = problem.paging.given() ? problem.paging.page_size : INT32_MAX;
  const Interval pages = keys.tiles_touched(page_size);
  for (int32_t page = pages.end - 1; page >= pages.begin; --page) {
    const Interval run = part_of(keys, page_size, page);
    const Slot slot = slot_of(problem.paging, entry.batch, entry.sequence.keys, run.begin);
    expect_box(ahead, view, view.offset(slot.batch, kv_heads.begin, slot.row), kv_heads.size(), run.size(),
               columns);
  }
}

void expect_k_and_v(Prefetcher& ahead, const Problem& problem, const Entry& entry, Interval kv_heads,
                    Interval keys) {
  expect_keys(ahead, problem, entry, problem.v, problem.dim_v, kv_heads, keys);
  expect_keys(ahead, problem, entry, problem.k, problem.dim, kv_heads, keys);
}

void expect_pairs(Prefetcher& ahead, const Entry& entry, const View& view, const Panel& rows, Interval keys) {
  expect_box(ahead, view, view.offset(entry.batch, rows.heads.begin, rows.queries.begin, keys.begin),
             rows.heads.size(), rows.queries.size(), keys.size());
}

}  // namespace regard::cpu
