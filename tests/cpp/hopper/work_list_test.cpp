// The rules of the work list, at the size of a real GPU. The conformance cases check the results.
#include "backends/hopper/work_list.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace regard::hopper {
namespace {

struct Request {
  int32_t queries, keys;
};

// A causal serving step, with 32 query heads in groups of 4.
class Step {
 public:
  explicit Step(const std::vector<Request>& requests, bool deterministic = false,
                int32_t capacity = 1 << 17) {
    for (const auto& [queries, keys] : requests) {
      offsets_.push_back(offsets_.back() + queries);
      lengths_.push_back(keys);
    }
    Problem& problem = rules_.problem;
    problem = {.batch = static_cast<int32_t>(requests.size()),
               .heads = 32,
               .kv_heads = 8,
               .group = 4,
               .queries = {offsets_.back(), offsets_.back()},
               .keys = {capacity, capacity},
               .band = {.right = 0},
               .bottom_right = true,
               .deterministic = deterministic};
    problem.queries.offsets = {offsets_.data(), 1, 0, DType::int32};
    problem.keys.lengths = {lengths_.data(), 1, 0, DType::int32};
    rules_.buffers = buffers_for_parts(rules_);
    for (int32_t batch = 0; batch < problem.batch; ++batch) {
      const SequenceLoad load = rules_.load_of(batch);
      total_ = {total_.products + load.products, total_.memory + load.memory};
      if (load.bound_by_products()) products_ += load.products;
    }
  }

  int32_t buffers() const { return rules_.buffers; }
  int32_t parts(int32_t batch) const { return rules_.parts_of(rules_.load_of(batch), total_); }
  int32_t blocks_for_products() const { return rules_.blocks_for_products(products_, total_); }

 private:
  std::vector<int32_t> offsets_{0}, lengths_;
  WorkRules rules_{.blocks = 132,
                   .head_sets = 8,
                   .group_tokens = gpu::Divisor(16),
                   .tile_tokens = gpu::Divisor(48),
                   .columns = gpu::Divisor(128)};
  Load total_;
  float products_ = 0;
};

TEST(WorkList, SplitsKeysOnlyToFillTheGpu) {
  EXPECT_EQ(Step({{1, 100'000}}).parts(0) * 8, 128);
  EXPECT_EQ(Step({{512, 32768}}).parts(0) * 11 * 8, 2 * 132);
  EXPECT_EQ(Step({{2048, 2048}}).parts(0), 1);
  EXPECT_EQ(Step(std::vector<Request>(100, {1, 4000})).parts(0), 1);
}

TEST(WorkList, SharesTheBlocksInProportionToTheWork) {
  std::vector<Request> requests(100, {1, 4000});
  EXPECT_EQ(Step(requests).blocks_for_products(), 0);
  requests.push_back({2000, 2000});
  EXPECT_NEAR(Step(requests).blocks_for_products(), 35, 6);
  EXPECT_EQ(Step({{2000, 2000}}).blocks_for_products(), 132);
}

TEST(WorkList, NeverNeedsMoreBuffersThanItHas) {
  std::mt19937 random(3);
  const auto up_to = [&](int bits) { return static_cast<int32_t>(random() % (2U << random() % bits)); };
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<Request> requests(1 + up_to(6));
    for (Request& request : requests) request = {up_to(10), up_to(17)};
    const Step step(requests, trial % 2 == 1);
    int64_t used = 0;
    for (int32_t batch = 0; batch < std::ssize(requests); ++batch) {
      if (step.parts(batch) > 1) used += int64_t{step.parts(batch)} * requests[batch].queries;
    }
    ASSERT_LE(used, step.buffers()) << trial;
  }
}

TEST(WorkList, BoundsItsBuffersByTheGpuAndTheNewTokens) {
  const std::vector<Request> requests(256, {30, 1000});
  for (const bool deterministic : {false, true})
    EXPECT_EQ(Step(requests, deterministic, 1 << 15).buffers(),
              Step(requests, deterministic, 1 << 30).buffers());
}

TEST(WorkList, WithDeterministicSplitsByASequencesOwnLengths) {
  const int32_t alone = Step({{2, 5000}}, true, 5000).parts(0);
  EXPECT_GT(alone, 1);
  EXPECT_EQ(Step({{2, 5000}, {3000, 90'000}, {1, 7}}, true).parts(0), alone);
}

}  // namespace
}  // namespace regard::hopper
