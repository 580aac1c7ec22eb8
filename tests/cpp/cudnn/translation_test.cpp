// What the back end refuses, and what it would ask of cuDNN. Neither needs a GPU.
#include "backends/cudnn/translation.hpp"

#include <gtest/gtest.h>

#include <functional>

#include "backends/cudnn/limits.hpp"
#include "regard/regard.hpp"
#include "semantics/validate.hpp"

namespace regard::cudnn {
namespace {

using Change = std::function<void(regard_problem&)>;

regard_tensor halves(std::initializer_list<int64_t> shape) { return tensor(nullptr, REGARD_FLOAT16, shape); }

Call call_with(const Change& change) {
  regard_problem given{.q = halves({2, 16, 4, 64}), .k = halves({2, 32, 2, 64}), .v = halves({2, 32, 2, 64})};
  change(given);
  const Description description{.problem = given, .outputs = {.out = given.q}};
  Call call;
  validate_tensors(description, call);
  validate_options(description, call.problem);
  call.features = features_of(description, call.problem);
  return call;
}

std::string refusal_of(const Change& change) {
  const Call call = call_with(change);
  if (!features.includes(call.features)) return "feature";
  const std::optional<Refusal> refusal = check_limits(call);
  return refusal ? refusal->code : "";
}

GraphSpec spec_of(const Call& call) {
  Workspace no_memory;
  return Translation(call, no_memory).spec();
}

GraphSpec spec_of(const Change& change) { return spec_of(call_with(change)); }

TEST(CudnnLimits, RefusesWhatCudnnWouldGetWrong) {
  EXPECT_EQ(refusal_of([](auto& p) { p.causal = true; }), "");
  EXPECT_EQ(refusal_of([](auto& p) { p.bias = halves({4, 16, 32}); }), "");
  EXPECT_EQ(refusal_of([](auto& p) { p.q.dtype = p.k.dtype = p.v.dtype = REGARD_FLOAT32; }), "feature");
  EXPECT_EQ(refusal_of([](auto& p) { p.q.shape[3] = p.k.shape[3] = p.v.shape[3] = 60; }), "head_dim");
  EXPECT_EQ(refusal_of([](auto& p) { p.k.shape[1] = p.v.shape[1] = 0; }), "size");
  EXPECT_EQ(refusal_of([](auto& p) { p.dropout_p = 0.5; }), "feature");
  EXPECT_EQ(refusal_of([](auto& p) { p.has_window_left = true; }), "feature");
  EXPECT_EQ(refusal_of([](auto& p) { p.has_scale = true; }), "feature");
  EXPECT_EQ(refusal_of([](auto& p) { p.k.strides[2] = 0; }), "alignment");
  EXPECT_EQ(refusal_of([](auto& p) { p.v.data = reinterpret_cast<void*>(2); }), "alignment");
  EXPECT_EQ(refusal_of([](auto& p) { p.bias = halves({2, 1, 1, 32}); }), "alignment");
}

TEST(CudnnCache, TheKeyHoldsEverythingButAddresses) {
  const GraphSpec plain = spec_of([](auto&) {});
  EXPECT_TRUE(plain == spec_of([](auto& p) { p.k.data = reinterpret_cast<void*>(4096); }));
  const Change changes[] = {
      [](auto& p) { p.v.strides[0] *= 2; },
      [](auto& p) { p.q.dtype = p.k.dtype = p.v.dtype = REGARD_BFLOAT16; },
      [](auto& p) { p.causal = true; },
      [](auto& p) { p.has_scale = true; },
      [](auto& p) { p.bias = halves({16, 32}); },
      [](auto& p) { p.seqlens_kv = tensor(nullptr, REGARD_INT64, {2}); },
  };
  for (const Change& change : changes) EXPECT_FALSE(plain == spec_of(change));

  Call elsewhere = call_with([](auto&) {});
  elsewhere.device.index = 1;
  EXPECT_FALSE(plain == spec_of(elsewhere));
}

}  // namespace
}  // namespace regard::cudnn
