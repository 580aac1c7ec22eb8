#include <gtest/gtest.h>

#include <thread>

#include "capi/small_call.hpp"

namespace regard::test {
namespace {

// A change to one of these breaks every program that was built against an earlier release.
static_assert(sizeof(regard_tensor) == 80 && sizeof(regard_device) == 8);
static_assert(offsetof(regard_problem, mask) == 312 && offsetof(regard_problem, backend) == 1504);
static_assert(offsetof(regard_outputs, stats) == 168 && offsetof(regard_gradients, dsinks) == 488);
static_assert(offsetof(regard_execution, threads) == 32 && offsetof(regard_plan, kernel) == 48);
static_assert(offsetof(regard_verdict, reason) == 72 && offsetof(regard_backend_info, variants) == 312);

// A struct as a later release might have it.
template <class T>
struct Grown {
  T known;
  int64_t newer;
};

class Abi : public testing::Test, protected SmallCall {
 protected:
  Abi() { problem.backend = "reference"; }
};

TEST_F(Abi, ANewerCallerWorksUntilItUsesANewField) {
  Grown<regard_problem> grown{problem, 1};
  grown.known.struct_size = sizeof(grown);
  EXPECT_EQ(regard_forward(&grown.known, &outputs, nullptr), REGARD_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("problem sets a field that is newer than this library"));
  EXPECT_TRUE(wrote_nothing());
  grown.newer = 0;
  EXPECT_EQ(regard_forward(&grown.known, &outputs, nullptr), REGARD_OK);
}

TEST_F(Abi, ANewerCallerReadsZeroInNewFields) {
  Grown<regard_plan> grown{{.struct_size = sizeof(grown)}, 5};
  ASSERT_EQ(regard_get_plan(&problem, &outputs, nullptr, &grown.known), REGARD_OK);
  EXPECT_STREQ(grown.known.backend, "reference");
  EXPECT_EQ(grown.known.struct_size, sizeof(grown));
  EXPECT_EQ(grown.newer, 0);
}

TEST_F(Abi, ASizeThatWasNeverSetIsRefused) {
  for (const size_t size : {size_t{0}, offsetof(regard_outputs, stats), SIZE_MAX}) {
    outputs.struct_size = size;
    EXPECT_EQ(forward(), REGARD_INVALID_VALUE);
    EXPECT_TRUE(last_error_has("outputs->struct_size"));
  }
}

TEST_F(Abi, NullPointersAndBadNumbersAreRefused) {
  regard_backend_info info{.struct_size = sizeof(info)};
  EXPECT_EQ(regard_forward(nullptr, &outputs, nullptr), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_forward(&problem, nullptr, nullptr), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_backward(&problem, &outputs, nullptr, nullptr), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_get_plan(&problem, &outputs, nullptr, nullptr), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_explain(&problem, &outputs, nullptr, 0, nullptr), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_describe_backend(-1, &info), REGARD_INVALID_VALUE);
  EXPECT_EQ(regard_describe_backend(regard_backend_count(), &info), REGARD_INVALID_VALUE);
  EXPECT_TRUE(wrote_nothing());
}

TEST_F(Abi, TakesTheStructsOfTheFirstRelease) {
  problem.struct_size = 1512;
  execution.struct_size = 40;
  problem.partial_keys = true;  // which lies beyond that, and which the reference would refuse
  EXPECT_EQ(backward(), REGARD_OK);
  regard_plan described{.struct_size = 176, .copies = "untouched"};
  EXPECT_EQ(regard_get_plan(&problem, &outputs, nullptr, &described), REGARD_OK);
  EXPECT_STREQ(described.copies, "untouched");
  problem.struct_size = sizeof problem;
  EXPECT_EQ(backward(), REGARD_UNSUPPORTED);
  EXPECT_TRUE(last_error_has("it does not take partial_keys"));
}

TEST_F(Abi, APlanGivesTheResultsOfAPlainCall) {
  SmallCall plain;
  plain.problem.backend = problem.backend;
  regard::forward(plain.problem, plain.outputs);
  regard::backward(plain.problem, plain.outputs, plain.gradients);
  const PlanHandle forward_plan(REGARD_FORWARD, problem, outputs);
  const PlanHandle backward_plan(REGARD_BACKWARD, problem, outputs, &gradients);
  forward_plan.run(problem, outputs);
  backward_plan.run(problem, outputs, &gradients);
  EXPECT_TRUE(results() == plain.results());
  EXPECT_STREQ(backward_plan.describe().kernel, "unfused float64 backward");
  EXPECT_THROW(forward_plan.run(problem, outputs, &gradients), Error);
  EXPECT_THROW(PlanHandle(0, problem, outputs), Error);
}

TEST_F(Abi, AskingNeedsNoData) {
  problem.seqlens_kv = tensor(nullptr, REGARD_INT32, {2});
  problem.q.data = outputs.out.data = gradients.dq.data = nullptr;
  EXPECT_STREQ(plan(problem, outputs).kernel, "unfused float64 forward");
  EXPECT_STREQ(plan(problem, outputs, &gradients).kernel, "unfused float64 backward");
  EXPECT_EQ(explain(problem, outputs).back().state, REGARD_CHOSEN);
}

TEST_F(Abi, ListsEveryBackEndWhetherBuiltOrNot) {
  std::string names;
  for (const regard_backend_info& info : backends()) {
    names += std::string(info.name) + " ";
    EXPECT_STRNE(info.detail, "");
  }
  EXPECT_EQ(names, "cpu short decode hopper tile cudnn reference ");
}

TEST_F(Abi, ExplainSaysNotBuiltExactlyWhereASwitchIsOff) {
  const int built[] = {REGARD_WITH_CPU,
                       REGARD_WITH_CUDA,
                       REGARD_WITH_CUDA | REGARD_WITH_TILE_HIP,
                       REGARD_WITH_HOPPER,
                       REGARD_WITH_TILE,
                       REGARD_WITH_CUDNN,
                       1};
  const std::vector<regard_verdict> verdicts = explain(problem, outputs);
  for (size_t n = 0; n < std::size(built); ++n) {
    EXPECT_EQ(verdicts.at(n).state == REGARD_NOT_BUILT, built[n] == 0) << verdicts[n].backend;
  }
}

TEST_F(Abi, TheCppLayerThrowsTheStatusAndTheMessage) {
  problem.dropout_p = -1;
  try {
    regard::forward(problem, outputs);
    FAIL() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), REGARD_INVALID_VALUE);
    EXPECT_STREQ(error.what(), "dropout_p is -1, but must be from 0 to 1");
  }
  EXPECT_THROW(tensor(nullptr, REGARD_FLOAT32, {1, 1, 1, 1, 1}), Error);
  EXPECT_THROW(tensor(nullptr, REGARD_FLOAT32, {1, 1}, {1}), Error);
}

void train_step(SmallCall& call, const char* backend) {
  call.problem.backend = backend;
  call.problem.causal = call.problem.deterministic = true;
  call.problem.dropout_p = 0.25;
  regard::forward(call.problem, call.outputs);
  regard::backward(call.problem, call.outputs, call.gradients);
}

void expect_own_results_and_errors(const char* backend, const SmallCall& alone, int thread) {
  for (int repeat = 0; repeat < 20; ++repeat) {
    SmallCall call;
    call.problem.layout = 100 + thread;
    EXPECT_EQ(call.forward(), REGARD_INVALID_VALUE);
    call.problem.layout = REGARD_BSHD;
    train_step(call, backend);
    EXPECT_TRUE(call.results() == alone.results());
    EXPECT_TRUE(last_error_has(std::to_string(100 + thread).c_str())) << regard_last_error();
  }
}

TEST(Threads, EachGetsItsOwnResultsAndItsOwnError) {
  for (const regard_backend_info& info : backends()) {
    if (info.state != REGARD_ABLE || info.device.type != REGARD_DEVICE_CPU) continue;
    SmallCall alone;
    train_step(alone, info.name);
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] { expect_own_results_and_errors(info.name, alone, thread); });
    }
  }
}

}  // namespace
}  // namespace regard::test
