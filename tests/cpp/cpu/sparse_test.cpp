// Where the visible pairs are linear in the tokens, so is what the schedulers hand to the kernels.
#include <gtest/gtest.h>

#include <atomic>

#include "backends/cpu/passes.hpp"

namespace regard::cpu {
namespace {

std::atomic<int64_t> tiles;

const Kernels counting_kernels{
    .operand_bytes = 4,
    .task_bytes = 384 << 10,
    .forward = [](const Call&, const ForwardTask& task,
                  Prefetcher&) { tiles += task.panels.count * task.blocks.count; },
    .merge = [](const Call&, const MergeTask&) {},
    .compute_deltas = [](const Call&, const Entry&, const Panel&, float*) {},
    .backward = [](const Call&, const BackwardTask& task,
                   Prefetcher&) { tiles += task.panels.count * task.blocks.count; },
    .write_row = [](const View&, int64_t, const float*, int, float) {}};

using ByToken = int32_t (*)(int32_t index, int32_t tokens);

struct Pattern {
  const char* name;
  ByToken id = nullptr, position = nullptr;
  Band band;
  ByToken shows_key = nullptr, shows_query = nullptr;
  bool lists_blocks = false;  // the first, and the diagonal's
};

int64_t tiles_visited(const Pattern& pattern, int32_t tokens, decltype(run_forward) run, int threads) {
  const auto tabulate = [&](ByToken value) {
    std::vector<int32_t> values;
    for (int32_t index = 0; value != nullptr && index < tokens; ++index)
      values.push_back(value(index, tokens));
    return values;
  };
  const auto view = [](const std::vector<int32_t>& values) {
    return IndexView{values.data(), 0, 1, values.empty() ? DType::absent : DType::int32};
  };
  const std::vector<int32_t> ids = tabulate(pattern.id);
  const std::vector<int32_t> positions = tabulate(pattern.position);
  const bool by_key = pattern.shows_key != nullptr;
  const std::vector<int32_t> shown = tabulate(by_key ? pattern.shows_key : pattern.shows_query);
  std::vector<uint8_t> mask(shown.begin(), shown.end());

  Call call;
  Problem& problem = call.problem;
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.dim = problem.dim_v = 64;
  problem.queries.capacity = problem.queries.max_length = tokens;
  problem.queries.segment_ids = view(ids);
  problem.queries.positions = view(positions);
  problem.keys = problem.queries;
  problem.band = pattern.band;
  if (!mask.empty()) problem.mask = {mask.data(), 0, 0, by_key ? 0 : 1, by_key ? 1 : 0, DType::boolean};
  std::vector<int32_t> lists{0, -1};
  for (int32_t row = 1; row < tokens / sparse_block_tokens; ++row) lists.insert(lists.end(), {0, row});
  if (pattern.lists_blocks) {
    problem.blocks = {.indices = {lists.data(), 0, 0, 2, 1, DType::int32},
                      .rows = tokens / sparse_block_tokens,
                      .width = 2};
  }
  call.gradients.dv.dtype = DType::float32;  // wanted, though these kernels write nothing

  tiles = 0;
  run(call, counting_kernels, threads);
  return tiles;
}

constexpr ByToken one = [](int32_t, int32_t) { return 1; };
constexpr ByToken rising = [](int32_t index, int32_t) { return index; };
constexpr ByToken at_both_ends = [](int32_t index, int32_t tokens) {
  return int32_t{index < 16 || index >= tokens - 16};
};
constexpr Band window{32, 0};

const Pattern patterns[] = {
    {.name = "one segment with positions", .id = one, .position = rising, .band = window},
    {.name = "falling positions",
     .id = one,
     .position = [](int32_t index, int32_t) { return -index; },
     .band = window},
    {.name = "two interleaved segments",
     .id = [](int32_t index, int32_t) { return 1 + index % 2; },
     .position = [](int32_t index, int32_t) { return index / 2; },
     .band = window},
    {.name = "each id in both halves",
     .id = [](int32_t index, int32_t tokens) { return 1 + index % (tokens / 2) / 64; }},
    {.name = "padding between few tokens", .id = at_both_ends},
    {.name = "key mask", .shows_key = at_both_ends},
    {.name = "key mask spread out",
     .shows_key = [](int32_t index, int32_t tokens) { return int32_t{index % (tokens / 8) == 0}; }},
    {.name = "key mask in a segment", .id = one, .shows_key = at_both_ends},
    {.name = "listed blocks", .lists_blocks = true},
    {.name = "query mask", .shows_query = [](int32_t index, int32_t) { return int32_t{index < 32}; }}};

TEST(SparseCalls, VisitTilesInProportionToTheTokens) {
  for (const Pattern& pattern : patterns) {
    for (const auto run : {run_forward, run_backward}) {
      for (const int threads : {1, 2}) {
        SCOPED_TRACE(
            sentence(pattern.name, run == run_forward ? ", forward on " : ", backward on ", threads));
        const int64_t few = tiles_visited(pattern, 8192, run, threads);
        const int64_t many = tiles_visited(pattern, 81920, run, threads);
        // Ten times the tokens: linear growth gives 10, and quadratic growth 100.
        EXPECT_GT(few, 0);
        EXPECT_LT(many, 15 * few);
      }
    }
  }
}

}  // namespace
}  // namespace regard::cpu
