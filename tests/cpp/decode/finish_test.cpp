// A call's last kernel, on the emulator. It merges split sequences, and gives NaN to those at fault.
#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <utility>

#include "base/dtype.hpp"
#include "capi/small_call.hpp"

namespace regard::test {
namespace {

bool is_nan(float value) { return std::isnan(value); }

regard_status pending_error() { return regard_take_pending_error({REGARD_DEVICE_CPU, 0}); }

std::vector<BFloat16> waves(int64_t count) {
  std::vector<BFloat16> values(count);
  float phase = 0;
  for (BFloat16& value : values) value = BFloat16::from(std::sin(phase += 1.7F));
  return values;
}

// Of a problem with two sequences, each one's part of out.
using Outs = std::array<std::vector<float>, 2>;

Outs forward(const regard_problem& problem) {
  const int64_t* shape = problem.q.shape;
  const int64_t each = shape[1] * shape[2] * shape[3];
  std::vector<BFloat16> out(2 * each);
  regard_outputs outputs{.struct_size = sizeof(regard_outputs)};
  outputs.out = tensor(out.data(), REGARD_BFLOAT16, {2, shape[1], shape[2], shape[3]});
  std::vector<std::byte> workspace(plan(problem, outputs, nullptr).workspace_bytes);
  regard_execution execution{.struct_size = sizeof(regard_execution)};
  execution.workspace = workspace.data();
  execution.workspace_bytes = workspace.size();
  EXPECT_EQ(regard_forward(&problem, &outputs, &execution), REGARD_OK) << regard_last_error();
  Outs outs;
  for (int64_t n = 0; n < 2 * each; ++n) outs.at(n / each).push_back(out[n].value());
  return outs;
}

void expect_fault(const Outs& sound, const Outs& found, int sequence, const char* argument) {
  EXPECT_TRUE(std::ranges::none_of(sound.at(sequence), is_nan));
  EXPECT_TRUE(std::ranges::all_of(found.at(sequence), is_nan));
  EXPECT_EQ(found.at(1 - sequence), sound.at(1 - sequence));
  EXPECT_EQ(pending_error(), REGARD_INVALID_VALUE);
  EXPECT_TRUE(last_error_has(argument)) << regard_last_error();
}

// One query for each of two sequences, of which the second is split.
struct SplitStep {
  static constexpr int32_t capacity = 960;

  int64_t page_size;
  std::vector<int32_t> lengths{5, capacity - 1};
  std::vector<int32_t> table;

  explicit SplitStep(int64_t size) : page_size(size), table(int64_t{2} * capacity / size) {
    std::iota(table.begin(), table.end(), 0);
  }

  Outs run() const {
    const int64_t pages = std::ssize(table);
    const std::vector<BFloat16> values = waves(pages * page_size * 16);
    regard_problem problem{.struct_size = sizeof(regard_problem)};
    problem.backend = "decode";
    problem.q = tensor(values.data(), REGARD_BFLOAT16, {2, 1, 1, 16});
    problem.k = problem.v = tensor(values.data(), REGARD_BFLOAT16, {pages, page_size, 1, 16});
    problem.seqlens_kv = tensor(lengths.data(), REGARD_INT32, {2});
    problem.page_table = tensor(table.data(), REGARD_INT32, {2, pages / 2});
    return forward(problem);
  }
};

// With pages of 1 the merge has a kernel of its own.
TEST(Finish, DoesNotMergeASequenceAtFault) {
  for (const int64_t page_size : {1, 2, 16}) {
    SCOPED_TRACE(page_size);
    const Outs sound = SplitStep(page_size).run();
    const auto spoilt = [&](auto spoil) {
      SplitStep step(page_size);
      spoil(step);
      return step.run();
    };
    expect_fault(sound, spoilt([](SplitStep& step) { step.table.front() = -1; }), 0, "page_table");
    expect_fault(sound, spoilt([](SplitStep& step) { step.table.end()[-2] = -1; }), 1, "page_table");
    expect_fault(sound, spoilt([](SplitStep& step) { step.lengths[1] += 2; }), 1, "seqlens_kv");
  }
}

TEST(Finish, ChecksEveryRowOfTheBlockLists) {
  constexpr int64_t tokens = REGARD_BLOCK_TOKENS + 1;
  const std::vector<BFloat16> values = waves(2 * tokens * 2 * 16);
  // Two sequences, heads, rows and entries.
  std::vector<int32_t> lists{0, 1, 1, -1, 0, -1, 0, 1, 1, -1, 0, 1, 0, 1, 0, -1};
  regard_problem problem{.struct_size = sizeof(regard_problem)};
  problem.backend = "tile";
  problem.q = problem.k = problem.v = tensor(values.data(), REGARD_BFLOAT16, {2, tokens, 2, 16});
  problem.block_indices = tensor(lists.data(), REGARD_INT32, {2, 2, 2, 2});
  const Outs sound = forward(problem);
  for (const int entry : {1, 6, 11, 15}) {
    const int32_t block = std::exchange(lists[entry], 2);
    expect_fault(sound, forward(problem), entry / 8, "block_indices holds 2");
    lists[entry] = block;
  }
}

}  // namespace
}  // namespace regard::test
