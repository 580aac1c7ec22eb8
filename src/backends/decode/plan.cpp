#include "backends/decode/plan.hpp"

#include "backends/decode/schedule.hpp"
#include "backends/gpu/fault_search.hpp"
#include "backends/gpu/merge.hpp"

namespace regard::decode {
namespace {

// The cost of a merge: in that time, a block with no rival for bandwidth reads about this many tiles.
constexpr int64_t merge_tiles = 3;

// An imbalance up to this factor costs nothing, since memory stays saturated while a few multiprocessors
// idle.
constexpr double slack = 1.15;

// Loads in flight that saturate one multiprocessor. More only lengthen the queues, and let some blocks fall
// behind.
constexpr int64_t enough_bytes_in_flight = int64_t{64} * 1024;

// Where splits are fixed, these bound the workspace and the merge's longest loop.
constexpr int32_t least_fixed_part_keys = 512;
constexpr int32_t most_fixed_parts = 64;

// For `Splitting::always`. It is prime, so that the tests' splits fall at uneven places.
constexpr int32_t least_forced_partitions = 7;

int resident_blocks(Tiling tiling, const arch::DeviceLimits& limits) {
  return clamped(limits.blocks_that_fit(tiling.shared_bytes(2)), 1, tiling.resident_blocks());
}

// Whether the sweeps are so many and so short that whole ones balance well, with nothing split.
bool has_many_short_sweeps(const Problem& problem, const arch::DeviceLimits& limits) {
  constexpr int64_t short_keys = 257;  // a query's own key, and a window of 256
  const int64_t keys = most_keys_seen(problem, 1);
  const int64_t usual_blocks = int64_t{limits.multiprocessors} * resident_blocks(tiling_for(problem), limits);
  return keys <= 4 * short_keys &&
         int64_t{problem.batch} * problem.kv_heads > usual_blocks * greater(keys, short_keys) / short_keys;
}

// Whether blocks will enter several sequences each, which is cheaper for solo blocks. With fewer sweeps they
// would only leave more parts to merge, and in a huge batch one wave is slow to measure the line.
bool has_many_uneven_sweeps(const Problem& problem, const arch::DeviceLimits& limits) {
  constexpr int32_t largest_batch = 1024;
  return problem.keys.ragged() && problem.batch <= largest_batch &&
         int64_t{problem.batch} * problem.kv_heads >= limits.multiprocessors;
}

void choose_stages(Params& params, Tiling tiling, const arch::DeviceLimits& limits) {
  const int64_t blocks = int64_t{params.schedule.partitions} * params.head_tiles.value();
  const int64_t resident =
      lesser<int64_t>(ceil_div<int64_t>(blocks, limits.multiprocessors), resident_blocks(tiling, limits));
  params.stages = resident <= limits.blocks_that_fit(tiling.shared_bytes(3)) ? 3 : 2;
  // A wide kernel keeps all its stages, since a latent cache fills only half of each.
  const bool is_enough = !tiling.wide() && resident * tiling.stage_bytes() >= enough_bytes_in_flight;
  params.steady_stages = is_enough ? 2 : params.stages;
}

void prepare_divisors(Params& params, Tiling tiling, int32_t queries, int wave_size) {
  const Problem& problem = params.problem;
  const int32_t row_tiles = ceil_div(problem.group * queries, tiling.rows());
  params.schedule.queries_per_sweep = Divisor(queries);
  params.page_size = Divisor(greater(problem.paging.page_size, 1));
  params.head_tiles = Divisor(problem.kv_heads * row_tiles);
  params.row_tiles = Divisor(row_tiles);
  params.parts = gpu::lay_out_parts(problem, queries, wave_size);
}

// Over a long 16-bit cache a sweep is bound by memory, so a tile costs the same under any number of rows.
// With e4m3 or a short window it is bound by arithmetic, so under more rows a stretch has fewer keys.
void choose_paces(Params& params, Tiling tiling) {
  const Problem& problem = params.problem;
  auto& paces = params.schedule.paces;
  const int32_t finishing = tiling.solo ? 4 : 1;  // a solo block's tiles are smaller
  for (Schedule::Pace& pace : paces) pace = {Divisor(tiling.tile_keys()), finishing};
  if (problem.deterministic || !problem.queries.ragged() || tiling.wide() || tiling.solo) return;
  if (!tiling.e4m3 && !has_short_window(problem)) return;
  const auto eighths = [&](int count) { return Divisor(tiling.tile_keys() * count / 8); };
  paces[1].stretch_keys = eighths(tiling.e4m3 ? 6 : 8);
  paces[2].stretch_keys = eighths(tiling.e4m3 ? 3 : 4);
}

// The most tiles of keys that any sweep can have.
int32_t most_tiles(const Params& params) {
  const Schedule& schedule = params.schedule;
  return schedule.tile_keys().units_in(most_keys_seen(params.problem, schedule.queries_per_sweep.value()));
}

// Drops the partitions that would not shorten the longest one, where sequences are never split.
int32_t partitions_of_whole_sequences(int32_t batch, int32_t partitions) {
  return ceil_div(batch, ceil_div(batch, partitions));
}

// Whether the host knows that all sequences have the same lengths, and that each is one sweep.
bool is_even(const Params& params) {
  const Problem& problem = params.problem;
  return !problem.keys.ragged() && !problem.queries.ragged() &&
         problem.queries.capacity <= params.schedule.queries_per_sweep.value();
}

// Whether a better balance may save more time than the merge takes.
bool splitting_pays(const Params& params) {
  const Problem& problem = params.problem;
  const int32_t tiles = most_tiles(params);
  if (tiles <= merge_tiles) return false;
  if (!is_even(params)) return true;
  const double even = static_cast<double>(problem.batch) / params.schedule.partitions;
  return (ceil_div(problem.batch, params.schedule.partitions) - slack * even) * tiles > merge_tiles;
}

void choose_splits(Params& params, int32_t blocks, Splitting splitting) {
  const Problem& problem = params.problem;
  Schedule& schedule = params.schedule;
  const bool forced = splitting == Splitting::always;
  if (splitting == Splitting::never) {
    schedule.most_parts = 1;
  } else if (problem.deterministic) {
    // Nothing here may depend on the batch, the queries or the cache's capacity.
    schedule.most_parts = forced ? most_fixed_parts : clamped(blocks / problem.kv_heads, 1, most_fixed_parts);
    schedule.least_part_tiles = Divisor(forced ? 1 : least_fixed_part_keys / schedule.tile_keys());
  } else if (!forced && (schedule.partitions == 1 || !splitting_pays(params))) {
    schedule.most_parts = 1;
  }
}

// A block pays its start-up latency again for each sequence that it enters. So this lowers the number of
// partitions until their ends would fall on the ends of equal sequences, unless that idles too much of the
// GPU.
void align_partitions(Params& params) {
  Schedule& schedule = params.schedule;
  const int32_t batch = params.problem.batch;
  if (schedule.most_parts == 1) {
    schedule.partitions = partitions_of_whole_sequences(batch, schedule.partitions);
    return;
  }
  const int32_t aligned = batch <= schedule.partitions
                              ? schedule.partitions / batch * batch
                              : partitions_of_whole_sequences(batch, schedule.partitions);
  const double tiles = static_cast<double>(batch) * most_tiles(params);
  if (tiles / aligned > slack * tiles / schedule.partitions + 1) return;
  schedule.partitions = aligned;
  schedule.partitions_per_sequence = Divisor(greater(aligned / batch, 1));
}

void measure_line(Params& params) {
  Schedule& schedule = params.schedule;
  schedule.sequence_length = work_of(params, 0).last.length;
  schedule.partition_length =
      ceil_div<int64_t>(int64_t{params.problem.batch} * schedule.sequence_length, schedule.partitions);
}

// With more blocks than fit on the GPU at once, its own scheduler balances them.
void give_each_sequence_a_partition(Params& params) {
  params.schedule.partitions = params.problem.batch;
  params.schedule.by_sequence = true;
  params.schedule.most_parts = 1;
}

void choose_partitions(Params& params, Tiling tiling, const arch::DeviceLimits& limits, Splitting splitting) {
  const Problem& problem = params.problem;
  Schedule& schedule = params.schedule;
  const bool has_one_sweep_each = problem.queries.length_hint <= schedule.queries_per_sweep.value();
  if (tiling.solo && has_many_short_sweeps(problem, limits)) {
    if (has_one_sweep_each) return give_each_sequence_a_partition(params);
    splitting = Splitting::never;
  }
  const int32_t blocks = limits.multiprocessors * resident_blocks(tiling, limits);
  schedule.partitions =
      greater(blocks / params.head_tiles, splitting == Splitting::always ? least_forced_partitions : 1);
  choose_splits(params, blocks, splitting);
  // The latent kernel is bound by its products, and so needs every multiprocessor.
  if (splitting != Splitting::always && has_one_sweep_each && !tiling.latent) align_partitions(params);
  if (is_even(params)) measure_line(params);
  schedule.by_sequence =
      problem.batch == 1 && schedule.partitions == schedule.partitions_per_sequence.value();
}

// Whether gpu/finish_kernel.hpp also does the merge. That spares an eager caller a launch, but costs the GPU
// a microsecond or two, so it is not for packed queries: those come from engines, which replay graphs. Each
// merging wave may also have to check a row of the page table, so the row must be short beside the keys.
bool merges_in_last_kernel(const Problem& problem) {
  const Paging& paging = problem.paging;
  return !problem.queries.packed() &&
         paging.pages_per_sequence <= int64_t{gpu::pages_per_round} * paging.page_size;
}

}  // namespace

Tiling tiling_for(const Problem& problem) {
  const int32_t dim = greater(problem.dim, problem.dim_v);
  return {dim <= 64 ? 64 : dim <= 128 ? 128 : dim <= 256 ? 256 : largest_head_dim, problem.has_e4m3_cache()};
}

Tiling fastest_tiling(const Problem& problem, const arch::DeviceLimits& limits) {
  // Solo blocks hide each other's latency only if enough of them fit. AMD's GPUs have no such kernels.
  constexpr Tiling largest_solo{.dim = 128, .solo = true};
  constexpr int least_resident = 6;
  const Tiling usual = tiling_for(problem);
  const Tiling solo{.dim = usual.dim, .e4m3 = usual.e4m3, .solo = true};
  if (problem.deterministic || usual.dim > largest_solo.dim || problem.group > solo.rows() ||
      resident_blocks(largest_solo, limits) < least_resident)
    return usual;
  const int64_t queries = longest_queries(problem);
  const bool are_short = has_many_short_sweeps(problem, limits);
  if (queries * problem.group <= solo.rows())
    return are_short || has_many_uneven_sweeps(problem, limits) ? solo : usual;
  // A prompt's keys are read again for every 16 rows, so a step with prompts must be mostly decodes.
  const bool is_mostly_decodes =
      problem.queries.packed() && queries > most_queries &&
      int64_t{problem.queries.capacity} * problem.group <= int64_t{problem.batch} * usual.rows();
  return are_short && is_mostly_decodes ? solo : usual;
}

int32_t most_keys_seen(const Problem& problem, int32_t queries) {
  return static_cast<int32_t>(
      lesser<int64_t>(problem.keys.max_length, problem.band.left + problem.band.right + queries));
}

bool has_short_window(const Problem& problem) {
  constexpr int64_t widest = 256;
  return problem.band.left + problem.band.right <= widest;
}

int32_t longest_queries(const Problem& problem) {
  const Side& queries = problem.queries;
  if (!queries.packed()) return queries.capacity;
  return lesser(greater(ceil_div(queries.capacity, greater(problem.batch, 1)), queries.length_hint),
                queries.max_length);
}

int32_t queries_in_a_tile(const Problem& problem, Tiling tiling) {
  return greater(tiling.rows() / problem.group, 1);
}

Params choose_schedule(const Problem& problem, Tiling tiling, int32_t queries_per_sweep,
                       const arch::DeviceLimits& limits, Splitting splitting) {
  Params params{.problem = problem};
  prepare_divisors(params, tiling, queries_per_sweep, limits.wave_size);
  choose_paces(params, tiling);
  choose_partitions(params, tiling, limits, splitting);
  choose_stages(params, tiling, limits);
  return params;
}

void take_parts(Params& params, Workspace& workspace) {
  const Schedule& schedule = params.schedule;
  const int32_t batch = params.problem.batch;
  if (schedule.splits_freely()) {
    gpu::take_buffers(params.parts, int64_t{2} * schedule.partitions, schedule.partitions, workspace);
  } else {
    params.buffers_per_sequence = schedule.parts_allowed(most_tiles(params));
    if (params.buffers_per_sequence < 2) return;
    gpu::take_buffers(params.parts, int64_t{batch} * params.buffers_per_sequence, batch, workspace);
  }
  if (merges_in_last_kernel(params.problem)) params.parts.checks_passed = workspace.take<uint64_t>(1);
}

}  // namespace regard::decode
