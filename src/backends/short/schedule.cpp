#include "backends/short/schedule.hpp"

#include "backends/gpu/delta_kernel.hpp"

namespace regard::short_keys {
namespace {

// The size of each part, when `count` is cut as evenly as it can be into the fewest parts of at most `most`.
int32_t even_part(int32_t count, int32_t most) { return ceil_div(count, ceil_div(count, most)); }

class Planner {
 public:
  Planner(const Job& job, const arch::DeviceLimits& limits, Division division)
      : job_(job),
        problem_(job.problem),
        limits_(limits),
        division_(division),
        dim_(padded_dim(problem_)),
        key_tiles_(ceil_div(problem_.keys.capacity, side)),
        head_tiles_(ceil_div(problem_.queries.capacity, side)),
        query_tiles_(problem_.group * head_tiles_) {}

  // Long steps have fewer barriers and fetch the keys less often. Short ones let more blocks be resident.
  std::optional<Schedule> choose() const {
    // Forward's waves share only the keys and the table, so with no table small blocks fill the GPU best.
    constexpr int32_t few_waves = 4;
    const int32_t in_forward = has_table(problem_) ? resident_waves(false, dim_) / 2 : few_waves;
    const int32_t longest = job_.backward ? key_tiles_ : in_forward;
    std::optional<Schedule> best;
    for (int32_t most = lesser(longest, query_tiles_); most > 0; --most) {
      const Schedule schedule = with_steps_of(even_part(query_tiles_, most));
      if (merit(schedule) > (best ? merit(*best) : 0)) best = schedule;
    }
    return best;
  }

 private:
  // An estimate of throughput: the resident waves, times the share of a step that is not overhead.
  double merit(const Schedule& schedule) const {
    constexpr double overhead_in_tiles = 2;
    return resident_blocks(schedule) * schedule.waves * schedule.step_tiles /
           (schedule.step_tiles + overhead_in_tiles);
  }

  int32_t resident_blocks(const Schedule& schedule) const {
    return lesser(resident_waves(job_.backward, dim_) / schedule.waves,
                  limits_.blocks_that_fit(schedule.shared.bytes));
  }

  // For this size of step, the division into blocks with the least estimated time.
  Schedule with_steps_of(int32_t step_tiles) const {
    constexpr int64_t finest_blocks = 4096;
    Schedule best = cut(step_tiles, 1);
    const int64_t least_blocks = best.blocks();
    if (division_ == Division::coarsest) return best;
    if (division_ == Division::finest) return cut(step_tiles, ceil_div(finest_blocks, least_blocks));
    // With more rounds of blocks the GPU idles less at the end, but in backward each block needs workspace
    // for its parts.
    const int most_rounds = job_.backward ? 2 : 8;
    const int64_t slots = int64_t{greater(resident_blocks(best), 1)} * limits_.multiprocessors;
    for (int rounds = 1; rounds <= most_rounds; ++rounds) {
      const Schedule other = cut(step_tiles, greater<int64_t>(rounds * slots / least_blocks, 1));
      if (duration(other, slots) < duration(best, slots)) best = other;
    }
    return best;
  }

  // Cuts the work of each of the largest possible blocks into up to `pieces`. It cuts between sequences
  // first, since that fetches no key twice and splits no sum of dk and dv.
  Schedule cut(int32_t step_tiles, int64_t pieces) const {
    // A block takes several sequences only to keep a table for them.
    const bool loops = job_.sums_bias_gradient || (has_table(problem_) && table_is_shared(problem_));
    const auto batch_parts =
        loops ? static_cast<int32_t>(lesser<int64_t>(pieces, problem_.batch)) : problem_.batch;
    const auto tile_parts = static_cast<int32_t>(loops ? pieces / batch_parts : pieces);
    // Forward's table covers one step.
    const int32_t tiles = !job_.backward && has_table(problem_) ? step_tiles : query_tiles_;
    return divided(step_tiles, round_up(ceil_div(tiles, tile_parts), step_tiles), batch_parts);
  }

  // The estimated time, in steps, on a GPU that runs `slots` blocks at once.
  double duration(const Schedule& schedule, int64_t slots) const {
    // A block's start and end cost more where it has parts of dk and dv to write.
    const double start = !job_.backward ? 0.5 : schedule.tile_parts.value() > 1 ? 4 : 1;
    const double steps = 1.0 * ceil_div(problem_.batch, schedule.batch_parts) *
                         ceil_div(schedule.part_tiles, schedule.step_tiles);
    return static_cast<double>(ceil_div(schedule.blocks(), slots)) * (start + steps);
  }

  Schedule divided(int32_t step_tiles, int32_t part_tiles, int32_t batch_parts) const {
    Schedule schedule{.dim = dim_,
                      .waves = job_.backward ? key_tiles_ : step_tiles,
                      .key_tiles = key_tiles_,
                      .head_tiles = gpu::Divisor(head_tiles_),
                      .query_tiles = query_tiles_,
                      .step_tiles = step_tiles,
                      .part_tiles = lesser(part_tiles, query_tiles_),
                      .kv_heads = gpu::Divisor(problem_.kv_heads),
                      .tile_parts = gpu::Divisor(ceil_div(query_tiles_, part_tiles)),
                      .batch_parts = batch_parts};
    schedule.shared = lay_out(schedule);
    return schedule;
  }

  SharedPlan lay_out(const Schedule& schedule) const {
    SharedPlan plan;
    const auto take = [&plan](int64_t bytes) {
      const uint32_t start = plan.bytes;
      plan.bytes = static_cast<uint32_t>(lesser<int64_t>(start + bytes, INT32_MAX));
      return start;
    };
    const bool several_sequences = schedule.batch_parts < problem_.batch;
    const bool several_steps = several_sequences || schedule.step_tiles < schedule.part_tiles;
    const int64_t pairs = int64_t{schedule.part_tiles} * key_tiles_;
    plan.key_stage_bytes = key_tiles_ * key_tile_bytes(dim_);
    plan.query_stage_bytes = schedule.step_tiles * query_tile_bytes(job_.backward, dim_);
    plan.keys = take(plan.key_stage_bytes * (several_sequences ? 2 : 1));
    // Forward holds its queries in registers, and fetches the next in their place.
    plan.queries = take(plan.query_stage_bytes * (job_.backward && several_steps ? 2 : 1));
    if (has_table(problem_)) plan.table = take(pairs * fragment_bytes(table_is_float32(problem_)));
    if (!job_.backward) return plan;
    plan.ds = take(arch::shared_matrix_bytes(side, schedule.step_tiles * key_tiles_ * side));
    if (job_.sums_bias_gradient) plan.dbias = take(pairs * fragment_bytes(true));
    plan.query_terms = take(schedule.step_tiles * side * int64_t{sizeof(gpu::QueryTerms)});
    return plan;
  }

  const Job& job_;
  const Problem& problem_;
  const arch::DeviceLimits& limits_;
  Division division_;
  int32_t dim_, key_tiles_, head_tiles_, query_tiles_;
};

}  // namespace

int32_t padded_dim(const Problem& problem) { return round_up(greater(problem.dim, problem.dim_v), dim_unit); }

std::optional<Schedule> choose_schedule(const Job& job, const arch::DeviceLimits& limits, Division division) {
  return Planner(job, limits, division).choose();
}

}  // namespace regard::short_keys
