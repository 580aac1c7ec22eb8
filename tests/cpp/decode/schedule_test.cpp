// How decode divides its keys, at the size of a real GPU. The conformance cases check the results.
#include "backends/decode/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "backends/decode/plan.hpp"

namespace regard::decode {
namespace {

constexpr arch::DeviceLimits h100{32, 132, 227 * 1024, 50 << 20};

using Lengths = std::vector<int32_t>;
using Partition = std::vector<WorkItem>;

// One query and 32 heads in groups of 4. Without lengths on the device, every cache is full.
Problem problem_of(const Lengths& lengths, int32_t capacity, bool on_device = true) {
  Problem problem{.batch = static_cast<int32_t>(lengths.size()),
                  .heads = 32,
                  .kv_heads = 8,
                  .group = 4,
                  .dim = 128,
                  .dim_v = 128,
                  .queries = {1, 1, 1},
                  .keys = {capacity, capacity, capacity}};
  if (on_device) problem.keys.lengths = {lengths.data(), 1, 0, DType::int32};
  return problem;
}

Params params_of(const Problem& problem, Splitting splitting = Splitting::automatic,
                 bool may_be_solo = false) {
  Workspace workspace;
  const Tiling tiling = may_be_solo ? fastest_tiling(problem, h100) : tiling_for(problem);
  Params params = choose_schedule(problem, tiling, problem.queries.length_hint, h100, splitting);
  take_parts(params, workspace);
  return params;
}

std::vector<Partition> partitions_of(const Params& params) {
  int64_t line = 0;
  for (int32_t batch = 0; batch < params.problem.batch; ++batch) line += work_of(params, batch).length();
  std::vector<Partition> partitions(params.schedule.partitions);
  for (int32_t partition = 0; partition < params.schedule.partitions; ++partition) {
    Walk walk = params.schedule.by_sequence
                    ? Walk::in_sequence(params, partition)
                    : Walk(partition, ceil_div<int64_t>(line, params.schedule.partitions), line, 0, 0);
    for (WorkItem item; walk.next(params, item);) partitions[partition].push_back(item);
  }
  return partitions;
}

std::vector<WorkItem> items_of(const Params& params, int32_t batch) {
  std::vector<WorkItem> items;
  for (const Partition& partition : partitions_of(params)) {
    std::ranges::copy_if(partition, std::back_inserter(items),
                         [&](const WorkItem& item) { return item.batch == batch; });
  }
  return items;
}

void expect_each_key_once(const Params& params, const Lengths& lengths) {
  const int64_t buffers =
      int64_t{params.parts.most_joins} * (params.schedule.splits_freely() ? 2 : params.buffers_per_sequence);
  std::set<int64_t> buffers_used;
  Lengths reached(lengths.size());
  Lengths parts_seen(lengths.size());
  for (const Partition& partition : partitions_of(params)) {
    for (const WorkItem& item : partition) {
      EXPECT_EQ(item.keys.begin, std::exchange(reached[item.batch], item.keys.end));
      EXPECT_EQ(item.part, parts_seen[item.batch]++);
      EXPECT_EQ(item.part + 1 == item.parts, item.keys.end == lengths[item.batch]);
      if (item.parts == 1) continue;
      EXPECT_LT(item.first_buffer + item.part, buffers);
      EXPECT_TRUE(buffers_used.insert(item.first_buffer + item.part).second);
    }
  }
  EXPECT_EQ(reached, lengths);
  EXPECT_EQ(std::ranges::count(parts_seen, 0), 0) << "an empty sequence has an output to write, too";
}

TEST(DecodeSchedule, ReadsEachKeyOnceAndGivesEachPartASlotOfItsOwn) {
  std::mt19937 random(7);  // NOLINT(*-msc*, bugprone-random-generator-seed): a failure must repeat
  const auto up_to = [&](int32_t most) { return std::uniform_int_distribution(0, most)(random); };
  for (int trial = 0; trial < 600 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const int32_t capacity = up_to(trial % 5 == 0 ? 300 : 20'000);
    Lengths lengths(1 + up_to(trial % 7 < 4 ? 10 : 150));
    for (int32_t& length : lengths) length = up_to(capacity) >> up_to(1) * up_to(15);
    Problem problem = problem_of(lengths, capacity);
    problem.deterministic = trial % 2 == 0;
    for (const bool may_be_solo : {false, true})
      expect_each_key_once(params_of(problem, static_cast<Splitting>(trial % 3), may_be_solo), lengths);
  }
}

TEST(DecodeSchedule, ReachesTheLongestLegalCache) {
  const Lengths lengths{INT32_MAX, 1, INT32_MAX};
  for (const bool deterministic : {false, true}) {
    Problem problem = problem_of(lengths, INT32_MAX);
    problem.deterministic = deterministic;
    expect_each_key_once(params_of(problem), lengths);
  }
}

TEST(DecodeSchedule, SpreadsOneLongSequenceAmongShortOnes) {
  Lengths lengths(64, 1000);
  lengths[40] = 100'000;
  const std::vector<Partition> partitions = partitions_of(params_of(problem_of(lengths, 131'072)));
  const double even = std::reduce(lengths.begin(), lengths.end()) / static_cast<double>(partitions.size());
  EXPECT_GE(partitions.size() * 8, 256U);
  for (const Partition& partition : partitions) {
    int64_t keys = 0;
    for (const WorkItem& item : partition) keys += item.keys.size();
    EXPECT_LT(keys, 1.05 * even);
  }
}

TEST(DecodeSchedule, GivesEachQueryAllOfItsKeysWhateverThePace) {
  std::mt19937 random(8);  // NOLINT(*-msc*, bugprone-random-generator-seed): a failure must repeat
  const auto up_to = [&](int32_t most) { return std::uniform_int_distribution(0, most)(random); };
  for (int trial = 0; trial < 100 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    Lengths keys(1 + up_to(20));
    Lengths queries(keys.size());
    for (int32_t& length : keys) length = up_to(5000) >> up_to(1) * up_to(10);
    for (int32_t& length : queries) length = up_to(70) >> up_to(5);
    Problem problem = problem_of(keys, 5000);
    problem.k.dtype = DType::e4m3;
    problem.queries = {70, 70, 16, false, {queries.data(), 1, 0, DType::int32}};
    std::vector<Lengths> reached;
    for (const int32_t length : queries) reached.emplace_back(length, -1);
    for (const Partition& partition : partitions_of(params_of(problem, static_cast<Splitting>(trial % 3)))) {
      for (const WorkItem& item : partition) {
        for (int32_t query = item.queries.begin; query < item.queries.end; ++query)
          EXPECT_EQ(std::exchange(reached[item.batch].at(query), item.keys.end),
                    item.part > 0 ? item.keys.begin : -1);
      }
    }
    for (size_t n = 0; n < keys.size(); ++n) EXPECT_EQ(reached[n], Lengths(queries[n], keys[n]));
  }
}

TEST(DecodeSchedule, NeedsNoMergeWhereWholeSequencesFillTheDevice) {
  for (const int32_t batch : {32, 128, 1000}) {
    EXPECT_EQ(params_of(problem_of(Lengths(batch), 8192, false)).parts.most_joins, 0) << batch;
  }
  for (const int32_t batch : {1, 8, 16, 34}) {
    EXPECT_GT(params_of(problem_of(Lengths(batch), 8192, false)).parts.most_joins, 0) << batch;
  }
}

TEST(DecodeSchedule, GivesManyShortSequencesASoloBlockEach) {
  const Lengths lengths(200, 5000);
  Problem problem = problem_of(lengths, 8192);
  problem.band = {127, 0};
  problem.bottom_right = true;
  EXPECT_TRUE(fastest_tiling(problem, h100).solo);
  const Params params = params_of(problem, Splitting::automatic, /*may_be_solo=*/true);
  EXPECT_EQ(params.parts.most_joins, 0);
  const std::vector<Partition> partitions = partitions_of(params);
  ASSERT_EQ(partitions.size(), lengths.size());
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    ASSERT_EQ(partitions[batch].size(), 1U);
    EXPECT_EQ(partitions[batch][0].batch, batch);
    EXPECT_EQ(partitions[batch][0].keys.size(), 128);
  }
}

TEST(DecodeSchedule, KeepsToTheUsualBlocksWhereSoloOnesWouldLose) {
  const Lengths lengths(200, 5000);
  const auto is_solo = [&](const arch::DeviceLimits& limits, auto change) {
    Problem problem = problem_of(lengths, 8192);
    change(problem);
    return fastest_tiling(problem, limits).solo;
  };
  EXPECT_TRUE(is_solo(h100, [](Problem&) {}));
  EXPECT_FALSE(is_solo(h100, [](Problem& p) { p.queries = {5, 5, 5}; }));
  EXPECT_FALSE(is_solo(h100, [](Problem& p) { p.batch = 1; }));
  EXPECT_FALSE(is_solo(h100, [](Problem& p) { p.dim = 256; }));
  EXPECT_FALSE(is_solo(h100, [](Problem& p) { p.deterministic = true; }));
  EXPECT_FALSE(is_solo({64, 304, 64 * 1024, 4 << 20}, [](Problem& p) { p.dim = p.dim_v = 64; }));
}

TEST(DecodeSchedule, DeterministicCutsFollowFromASequencesOwnLength) {
  const auto splits = [](const Lengths& lengths, int32_t capacity, int32_t batch, bool on_device) {
    Problem problem = problem_of(lengths, capacity, on_device);
    problem.deterministic = true;
    Lengths ends;
    for (const WorkItem& item : items_of(params_of(problem), batch)) ends.push_back(item.keys.end);
    return ends;
  };
  for (const int32_t length : {0, 100, 1024, 5000, 70'001}) {
    const Lengths alone = splits({length}, length, 0, false);
    EXPECT_EQ(alone.size() > 1, length >= 1024);
    EXPECT_EQ(splits({7, 90'000, length, 0}, 100'000, 2, true), alone);
    EXPECT_EQ(splits(Lengths(200, length), length + 999, 117, true), alone);
  }
}

TEST(Divisor, DividesAsTheOperatorDoes) {
  for (const int32_t by : {1, 2, 3, 7, 48, 64, 641, 65'537, (1 << 30) + 1, INT32_MAX}) {
    for (const int32_t number : {0, 1, by - 1, by, INT32_MAX / by * by - 1, INT32_MAX / by * by, INT32_MAX}) {
      EXPECT_EQ(number / Divisor(by), number / by) << number << " by " << by;
      EXPECT_EQ(number % Divisor(by), number % by);
      EXPECT_EQ(Divisor(by).units_in(number), ceil_div(number, by));
    }
  }
}

}  // namespace
}  // namespace regard::decode
