#include "backends/hopper/estimates.hpp"

#include <cmath>

namespace regard::hopper {
namespace {

// Whether the items' lengths range evenly from zero to twice the mean, as they do under a causal mask.
bool is_triangular(const Problem& problem) {
  const int64_t keys = typical_length(problem.keys, problem.batch);
  return problem.band.bounded() && problem.band.left + problem.band.right >= keys / 2 &&
         2 * typical_length(problem.queries, problem.batch) > keys;
}

// How long the busiest multiprocessor works, in items of mean length.
double busiest(const Problem& problem, double items, int32_t multiprocessors) {
  const double share = items / multiprocessors;
  const bool uneven = is_triangular(problem) || problem.keys.ragged() || problem.segmented();
  if (!uneven) return std::ceil(share);
  // The longest item takes twice the mean, so no kernel ends sooner than that. With more work, long and short
  // items even out, except for about a quarter of an item at the end.
  return share > 2 ? share + 0.25 : 2;
}

// The number of parts of a group that takes the least time, with tiles of `rows` keys.
int32_t fastest_parts(const Problem& problem, int32_t rows, int32_t multiprocessors) {
  // Writing one part's gradients and summing them takes as long as streaming this many queries of one head.
  constexpr double queries_per_part = 400;
  // Each item has float32 partial gradients in the workspace, so this limit bounds the workspace.
  const double most_items = 16.0 * multiprocessors;
  const auto items = static_cast<double>(most_tiles(problem.keys, problem.batch, rows) * problem.kv_heads);
  const double queries = static_cast<double>(keys_seen(problem)) * problem.group *
                         static_cast<double>(typical_length(problem.queries, problem.batch)) /
                         greater(static_cast<double>(typical_length(problem.keys, problem.batch)), 1.0);
  const auto time = [&](int32_t parts) {
    return busiest(problem, items * parts, multiprocessors) * queries / parts +
           (parts > 1 ? items * parts / multiprocessors * queries_per_part : 0);
  };
  int32_t best = 1;
  for (int32_t parts = 2; parts <= problem.group && items > 0 && items * parts < most_items; ++parts) {
    if (problem.group % parts == 0 && time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace

int32_t packed_heads(const Problem& problem, const View& out, const Tiling& tiling) {
  constexpr int32_t rows = 64;
  constexpr int32_t most_spare_rows = 4;
  // Only a general kernel takes segments that form no runs, whose summaries are by blocks of 64 tokens.
  const bool has_rows_of_one_head = problem.mask.given() || problem.bias.given() || problem.slopes.given() ||
                                    problem.dropout.active || (problem.segmented() && tiling.general()) ||
                                    problem.blocks.given() || problem.relative_bias.given() ||
                                    problem.score_function.given();
  if (tiling.job != Job::forward || has_rows_of_one_head || problem.q.head_stride <= 0 ||
      out.head_stride <= 0)
    return 1;
  // Take the largest divisor of the group that leaves few of a warpgroup's rows unused.
  int32_t heads = lesser(problem.group, rows);
  while (problem.group % heads != 0 || rows % heads > most_spare_rows) --heads;
  return heads;
}

// The host does not know how long segments are. They usually pack short documents, so 2,048 is assumed.
int64_t keys_seen(const Problem& problem) {
  const int64_t keys =
      lesser<int64_t>(typical_length(problem.keys, problem.batch), problem.segmented() ? 2048 : INT32_MAX);
  const int64_t listed = problem.blocks.given() ? int64_t{problem.blocks.width} * sparse_block_tokens : keys;
  return lesser(lesser(problem.band.left + problem.band.right, listed),
                problem.band.bounded() ? keys / 2 : keys);
}

double forward_time(const Problem& problem, const View& out, const Tiling& tiling, int32_t multiprocessors) {
  constexpr double steps_for_ends = 1.5;  // an item's first maxima, its masking and its epilogue
  const int32_t packed = packed_heads(problem, out, tiling);
  const int32_t groups = ceil_div(problem.queries.max_length, 64 / packed);
  const int32_t tiles = ceil_div(groups, tiling.groups);
  if (tiles == 0) return 0;
  // A warpgroup that has no rows saves about half its share of the time.
  const double rows = (tiling.rows() + 64.0 * groups / tiles) / 2;
  // A window may begin anywhere in a tile of keys.
  const int32_t queries = tiling.rows() / packed;
  const auto window = static_cast<double>(problem.band.left + problem.band.right + queries);
  const double steps =
      lesser<double>(ceil_div(problem.keys.max_length, tiling.columns), (window - 1) / tiling.columns + 1);
  return busiest(problem, 1.0 * tiles * problem.batch * problem.heads / packed, multiprocessors) * rows *
         (steps + steps_for_ends) * tiling.columns;
}

// A pair's tile has half the keys. It gets no more parts than a whole one would, so no more workspace.
int32_t parts_of_group(const Problem& problem, const Tiling& tiling, int32_t multiprocessors) {
  return lesser(fastest_parts(problem, tiling.rows(), multiprocessors),
                fastest_parts(problem, 64 * tiling.consumers(), multiprocessors));
}

}  // namespace regard::hopper
