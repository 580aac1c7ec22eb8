#include "backends/hopper/work_list.hpp"

namespace regard::hopper {

int32_t buffers_for_parts(const WorkRules& rules) {
  constexpr int32_t tiles_per_block = 4;
  const Problem& problem = rules.problem;
  const Side& queries = problem.queries;
  const int32_t steps =
      rules.steps_of(problem.keys.max_length, lesser(queries.max_length, rules.tile_tokens.value()));
  if (problem.segmented() || problem.heads > gpu::most_merged_heads ||
      steps < 2 * WorkRules::least_part_steps)
    return 0;

  const int64_t tokens = int64_t{queries.capacity} * (queries.packed() ? 1 : problem.batch);
  WorkRules with_buffers = rules;
  if (problem.deterministic) {
    if (!queries.ragged() && 2 * queries.capacity > WorkRules::most_fixed_buffers) return 0;
    const int64_t parts = lesser(steps / WorkRules::fixed_part_steps, WorkRules::most_fixed_parts);
    const int64_t buffers = lesser(tokens * parts, int64_t{problem.batch} * WorkRules::most_fixed_buffers);
    return parts > 1 ? static_cast<int32_t>(lesser<int64_t>(buffers, INT32_MAX)) : 0;
  }
  // A sequence with about as many queries as keys has enough items to fill the GPU without a split.
  if (!problem.may_have_cache()) return 0;
  const int64_t in_tiles =
      int64_t{tiles_per_block} * rules.blocks * rules.tile_tokens.value() / rules.head_sets;
  const int64_t parts = lesser(steps / WorkRules::least_part_steps, WorkRules::most_parts);
  with_buffers.buffers = static_cast<int32_t>(lesser(in_tiles, tokens * parts + 1));
  if (queries.ragged() || problem.keys.ragged()) return with_buffers.buffers;

  // All sequences are alike, so the host can tell whether any would be split.
  const SequenceLoad load = rules.load_of(0);
  const auto batch = static_cast<float>(problem.batch);
  const Load total{load.products * batch, load.memory * batch};
  return with_buffers.parts_of(load, total) > 1 ? with_buffers.buffers : 0;
}

}  // namespace regard::hopper
