#include "backends/gpu/decode/plan.hpp"

namespace regard::gpu::decode {
namespace {

// A block that has memory to itself reads about this many tiles in the time that a merge takes.
constexpr int64_t merge_tiles = 4;

// Where cuts are fixed, these bound the workspace and the merge's longest loop.
constexpr int32_t least_fixed_part_keys = 256;
constexpr int32_t most_fixed_parts = 64;

int resident_blocks(Tiling tiling, int stages, const arch::DeviceLimits& limits) {
  return clamped(limits.shared_bytes / (stages * tiling.stage_bytes()), 1, tiling.resident_blocks());
}

int stages_for(Tiling tiling, const arch::DeviceLimits& limits) {
  return resident_blocks(tiling, 3, limits) == tiling.resident_blocks() ? 3 : 2;
}

// That any pass can have.
int32_t most_tiles(const Params& params) {
  const Problem& problem = params.problem;
  const int64_t in_band = problem.band.left + problem.band.right + problem.queries.max_length;
  const auto keys = static_cast<int32_t>(lesser<int64_t>(problem.keys.max_length, in_band));
  return ceil_div(keys, params.schedule.tile_keys);
}

// As few shares as give each the same number of whole sequences.
int32_t shares_of_whole_sequences(int32_t batch, int32_t shares) {
  return ceil_div(batch, ceil_div(batch, shares));
}

bool cutting_pays(const Params& params, const arch::DeviceLimits& limits) {
  const Problem& problem = params.problem;
  const int64_t tiles = most_tiles(params);
  if (tiles <= merge_tiles) return false;
  if (problem.keys.ragged() || problem.queries.ragged()) return true;

  // The sequences, under one track each, that the busiest multiprocessor would have, and an even part.
  const int32_t shares = shares_of_whole_sequences(problem.batch, params.schedule.shares);
  const int64_t busiest = ceil_div<int64_t>(int64_t{shares} * params.tracks(), limits.multiprocessors) *
                          ceil_div(problem.batch, shares);
  const double even = static_cast<double>(problem.batch) * params.tracks() / limits.multiprocessors;
  // Memory stays busy while a few multiprocessors idle.
  constexpr double slack = 1.15;
  return (static_cast<double>(busiest) - slack * even) * static_cast<double>(tiles) > merge_tiles;
}

void choose_cuts(Params& params, const arch::DeviceLimits& limits, int32_t blocks, Splitting splitting) {
  const Problem& problem = params.problem;
  Schedule& schedule = params.schedule;
  schedule.shares = greater(blocks / params.tracks(), splitting == Splitting::always ? 7 : 1);
  const bool forced = splitting == Splitting::always;
  if (splitting == Splitting::never) {
    schedule.most_parts = 1;
  } else if (problem.deterministic) {
    // Nothing here may depend on the batch, the queries or the cache's capacity.
    schedule.most_parts = forced ? most_fixed_parts : clamped(blocks / problem.kv_heads, 1, most_fixed_parts);
    schedule.least_part_tiles = forced ? 1 : least_fixed_part_keys / schedule.tile_keys;
  } else if (!forced && (schedule.shares == 1 || !cutting_pays(params, limits))) {
    schedule.most_parts = 1;
  }
  if (schedule.most_parts == 1 && !problem.queries.packed()) {
    schedule.shares = shares_of_whole_sequences(problem.batch, schedule.shares);
  }
}

Parts take_parts(const Params& params, Workspace& workspace) {
  const Schedule& schedule = params.schedule;
  const int32_t slots_per_sequence = schedule.cuts_freely() ? 0 : schedule.parts_allowed(most_tiles(params));
  if (slots_per_sequence == 1) return {};
  const int64_t joins = schedule.cuts_freely() ? schedule.shares : params.problem.batch;
  const int64_t rows = params.part_row(joins * (schedule.cuts_freely() ? 2 : slots_per_sequence), 0, 0);
  return {workspace.take<RowStats>(rows), workspace.take<float>(rows * params.problem.dim_v),
          workspace.take<Join>(joins), slots_per_sequence};
}

}  // namespace

Tiling tiling_for(const Problem& problem) {
  const int32_t dim = greater(problem.dim, problem.dim_v);
  return {dim <= 64 ? 64 : (dim <= 128 ? 128 : 256)};
}

int32_t queries_per_pass(const Problem& problem) {
  const Side& queries = problem.queries;
  if (!queries.packed()) return queries.capacity;
  const int32_t mean = lesser(ceil_div(queries.capacity, greater(problem.batch, 1)), queries.max_length);
  const bool hint_says_nothing =
      queries.length_hint >= queries.max_length && queries.max_length > most_queries;
  return hint_says_nothing ? mean : greater(mean, lesser(queries.length_hint, queries.max_length));
}

Params plan(const Problem& problem, const Outputs& outputs, const arch::DeviceLimits& limits,
            Splitting splitting, Workspace& workspace) {
  const Tiling tiling = tiling_for(problem);
  Params params{problem, outputs};
  params.stages = stages_for(tiling, limits);
  params.schedule.tile_keys = tiling.tile_keys();
  params.schedule.queries_per_pass = queries_per_pass(problem);
  choose_cuts(params, limits, limits.multiprocessors * resident_blocks(tiling, params.stages, limits),
              splitting);
  params.parts = take_parts(params, workspace);
  return params;
}

}  // namespace regard::gpu::decode
