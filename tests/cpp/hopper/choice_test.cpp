// Which kernels the host chooses for a call, on a GPU of an H100's size.
#include "backends/hopper/choice.hpp"

#include <gtest/gtest.h>

#include "backends/hopper/eight_bit/choice.hpp"
#include "backends/hopper/needs.hpp"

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

Choice on_h100(const Call& call) { return choose_kernels(call, 132).value(); }

void expect_fit(const Tiling* tiling, const Call& call) {
  const Problem& problem = call.problem;
  ASSERT_NE(tiling, nullptr);
  EXPECT_GE(tiling->dim, problem.dim);
  EXPECT_GE(tiling->dim_v, problem.dim_v);
  EXPECT_TRUE(features_of(tiling->family).includes(call.features));
  EXPECT_TRUE(tiling->takes_blocks() || !problem.blocks.given());
  EXPECT_TRUE(tiling->takes_masks() || !problem.mask.given());
  EXPECT_FALSE(extras_for(call, *tiling).has(~tiling->extras().bits));
}

// Checks that forward and each of dq, dk and dv get a kernel that takes the call.
void expect_every_result(Call call) {
  call.operation = Operation::forward;
  expect_fit(on_h100(call).of_queries, call);
  call.operation = Operation::backward;
  const Choice choice = on_h100(call);
  ASSERT_NE(choice.of_keys, nullptr);
  expect_fit(choice.fused() ? choice.of_keys : choice.of_queries, call);
  expect_fit(choice.of_keys, call);
}

void give_blocks(Call& call) {
  call.features.add(Feature::blocks);
  call.problem.blocks = {.indices = {.dtype = DType::int32}, .width = 9};
}

void give_key_bias(Call& call) {
  call.features.add(Feature::bias);
  call.problem.bias = {.column_stride = 1, .dtype = DType::float32};
}

constexpr void (*options[])(Call&) = {
    [](Call& /*call*/) {},
    give_key_bias,
    [](Call& call) { call.features.add(Feature::softcap), call.problem.softcap = 30; },
    [](Call& call) { call.features.add(Feature::dropout), call.problem.dropout.active = true; },
    [](Call& call) { call.features.add(Feature::mask), call.problem.mask.dtype = DType::boolean; },
    [](Call& call) { call.features.add(Feature::bias), call.problem.bias = given; },
};

TEST(Choice, SumsAKeyBiasBesideDkUnlessBitsMustRepeat) {
  Call call = call_of(Operation::backward, 8192, 128, 128);
  give_key_bias(call);
  call.gradients.dbias = call.problem.bias;
  call.gradients.bias_shape = {.columns = 8192};
  EXPECT_TRUE(on_h100(call).fused() && on_h100(call).sums_key_bias);
  call.problem.deterministic = true;
  EXPECT_FALSE(on_h100(call).fused() || on_h100(call).sums_key_bias);
}

TEST(Choice, HasNoKernelForARelativeBiasUnderACap) {
  Call call = call_of(Operation::forward, 1000, 64, 64);
  call.features.add(Feature::relative_bias);
  call.problem.relative_bias.dtype = DType::float32;
  EXPECT_TRUE(choose_kernels(call, 132).has_value());
  call.problem.softcap = 30;
  EXPECT_FALSE(choose_kernels(call, 132).has_value());
}

TEST(Choice, CoversEveryPairOfHeadDimsWithEachOption) {
  for (int32_t dim = 8; dim <= 256; dim += 8) {
    for (int32_t dim_v = 8; dim_v <= 256; dim_v += 8) {
      for (const int32_t tokens : {100, 10000}) {
        Call call = call_of(Operation::forward, tokens, dim, dim_v);
        expect_every_result(call);
        for (const auto give : options) {
          Call with_option = call;
          give(with_option);
          expect_every_result(with_option);
          give_blocks(with_option);
          expect_every_result(with_option);
        }
      }
    }
  }
}

TEST(Choice, GivesThePlainKernelsNothingThatTheyHaveNotDeclared) {
  Call call = call_of(Operation::forward, 1000, 64, 64);
  for (const Argument& argument : arguments) {
    call.features = {argument.feature};
    EXPECT_EQ(on_h100(call).of_queries->plain(), features_of(Family::plain).has(argument.feature))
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

TEST(Choice, TakesTheLargerTileForShortPackedDocuments) {
  const auto rows = [](int32_t documents, int32_t dim, bool deterministic) {
    Call call = call_of(Operation::forward, 32768, dim, dim);
    call.problem.batch = documents;
    call.problem.queries.offsets = call.problem.keys.offsets = {.dtype = DType::int32};
    call.problem.deterministic = deterministic;
    return on_h100(call).of_queries->rows();
  };
  EXPECT_EQ(rows(128, 64, false), 256);
  EXPECT_EQ(rows(16, 64, false), 192);
  EXPECT_EQ(rows(128, 128, false), 192);
  EXPECT_EQ(rows(128, 64, true), 192);
}

TEST(Choice, SumsAFunctionsFloatsInTheDqKernel) {
  Call call = call_of(Operation::backward, 8192, 256, 256);
  call.gradients = {.dout = given, .dscore_floats = given};
  const Choice choice = on_h100(call);
  EXPECT_EQ(choice.of_queries->job, Job::dq);
  EXPECT_EQ(choice.of_keys, nullptr);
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
  call.features = {Feature::drafts};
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

// 4,096 queries a sequence against a cache with this much room, whose lengths only the device knows.
Call against_cache(int32_t batch, int32_t room, bool deterministic) {
  Call call = call_of(Operation::forward, 4096, 128, 128);
  Problem& problem = call.problem;
  problem.batch = batch;
  problem.keys = {room, room, room};
  problem.keys.lengths = {.dtype = DType::int32};
  problem.may_round_to_8_bits = true;
  problem.deterministic = deterministic;
  return call;
}

TEST(EightBits, PayOnlyAgainstManyKeys) {
  EXPECT_FALSE(eight_bit::is_chosen(against_cache(1, 2048, false)));
  EXPECT_TRUE(eight_bit::is_chosen(against_cache(1, 16384, false)));
}

TEST(EightBits, DeterministicChoiceIgnoresTheBatchAndTheCachesRoom) {
  for (const int32_t batch : {1, 2, 64}) {
    for (const int32_t room : {2048, 4096, 16384})
      EXPECT_FALSE(eight_bit::is_chosen(against_cache(batch, room, true)));
  }
}

}  // namespace
}  // namespace regard::hopper
