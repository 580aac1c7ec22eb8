#include "backends/hopper/choice.hpp"

#include <gtest/gtest.h>

namespace regard::hopper {
namespace {

constexpr View given{.dtype = DType::bfloat16};

Call call_of(Operation operation, int32_t tokens, int32_t dim, int32_t dim_v) {
  const Side side{tokens, tokens, tokens};
  Call call{
      {.problem =
           {.batch = 2, .heads = 4, .kv_heads = 4, .dim = dim, .dim_v = dim_v, .queries = side, .keys = side},
       .gradients = {.dout = given, .dq = given, .dk = given, .dv = given}}};
  call.operation = operation;
  return call;
}

Choice on_h100(const Call& call) { return choose_kernels(call, 132); }

void expect_fit(const Tiling* tiling, const Call& call) {
  const Problem& problem = call.problem;
  ASSERT_NE(tiling, nullptr);
  EXPECT_GE(tiling->dim, problem.dim);
  EXPECT_GE(tiling->dim_v, problem.dim_v);
  EXPECT_EQ(tiling->general(), call.features.has(Feature::softcap));
}

void expect_every_result(Call call) {
  call.operation = Operation::forward;
  expect_fit(on_h100(call).of_queries, call);
  call.operation = Operation::backward;
  const Choice choice = on_h100(call);
  ASSERT_NE(choice.of_keys, nullptr);
  expect_fit(choice.fused() ? choice.of_keys : choice.of_queries, call);
  expect_fit(choice.of_keys, call);
  expect_fit(choice.of_keys->makes_dv() ? choice.of_keys : choice.of_values, call);
}

TEST(Choice, CoversEveryPairOfHeadDims) {
  for (int32_t dim = 8; dim <= 256; dim += 8) {
    for (int32_t dim_v = 8; dim_v <= 256; dim_v += 8) {
      for (const int32_t tokens : {100, 10000}) {
        Call call = call_of(Operation::forward, tokens, dim, dim_v);
        expect_every_result(call);
        call.features = {Feature::softcap};
        expect_every_result(call);
      }
    }
  }
}

TEST(Choice, GivesThePlainKernelsNothingThatTheyHaveNotDeclared) {
  Call call = call_of(Operation::forward, 1000, 64, 64);
  for (const Argument& argument : arguments) {
    call.features = {argument.feature};
    EXPECT_EQ(on_h100(call).of_queries->general(), !features_of(Family::plain).has(argument.feature))
        << argument.name;
  }
}

TEST(Choice, FusesOnlyLongSequencesThatNeedNotRepeat) {
  Call call = call_of(Operation::backward, 8192, 128, 128);
  EXPECT_TRUE(on_h100(call).fused());
  EXPECT_FALSE(on_h100(call_of(Operation::backward, 256, 128, 128)).fused());
  call.problem.deterministic = true;
  EXPECT_FALSE(on_h100(call).fused());
}

TEST(Choice, RefusesTheFusedVariantWhereItCannotRun) {
  Call call = call_of(Operation::backward, 64, 128, 128);
  call.variant = "fused";
  EXPECT_FALSE(check_variant(call).has_value());
  EXPECT_TRUE(on_h100(call).fused());
  call.problem.deterministic = true;
  EXPECT_STREQ(check_variant(call).value().code, "variant");
}

int forward_rows(int32_t batch, int32_t tokens, int32_t dim) {
  Call call = call_of(Operation::forward, tokens, dim, dim);
  call.problem.batch = batch;
  return on_h100(call).of_queries->rows();
}

TEST(Choice, TakesTheAlternateWhereItPadsLessOrFillsTheGpu) {
  EXPECT_EQ(forward_rows(500, 200, 64), 256);
  EXPECT_EQ(forward_rows(500, 380, 64), 192);
  EXPECT_EQ(forward_rows(4, 1000, 128), 128);
  EXPECT_EQ(forward_rows(40, 5000, 128), 192);
}

TEST(Choice, IgnoresTheBatchWhereBitsMustRepeat) {
  Call call = call_of(Operation::forward, 1000, 128, 128);
  call.problem.deterministic = true;
  const Tiling* in_a_small_batch = on_h100(call).of_queries;
  call.problem.batch = 500;
  EXPECT_EQ(on_h100(call).of_queries, in_a_small_batch);
}

TEST(Choice, RefusesTheAlternateWhereThereIsNone) {
  Call call = call_of(Operation::forward, 380, 64, 64);
  call.variant = "alternate";
  EXPECT_FALSE(check_variant(call).has_value());
  EXPECT_EQ(on_h100(call).of_queries->rows(), 256);
  call.features = {Feature::softcap};
  EXPECT_STREQ(check_variant(call).value().code, "variant");
  call.features = {};
  call.operation = Operation::backward;
  EXPECT_STREQ(check_variant(call).value().code, "variant");
}

TEST(Choice, RunsOnlyTheKernelsOfTheGradientsAskedFor) {
  Call call = call_of(Operation::backward, 8192, 64, 64);
  call.gradients = {.dout = given, .dq = given};
  const Choice choice = on_h100(call);
  EXPECT_EQ(choice.of_queries->job, Job::dq);
  EXPECT_EQ(choice.of_keys, nullptr);
}

}  // namespace
}  // namespace regard::hopper
