// What the back end claims to cover, on ordinary data, where a wrong result cannot be put down to cuDNN.
#include <gtest/gtest.h>

#include "conformance/check.hpp"
#include "regard/regard.hpp"

namespace regard::conformance {

void PrintTo(const Case& spec, std::ostream* stream) { *stream << name_of(spec); }

namespace {

std::vector<Case> covered_cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* kind) -> Case& {
    return cases.emplace_back(
        Case{.kind = kind, .batch = 3, .heads = 4, .sq = 200, .skv = 200, .seed = cases.size()});
  };
  for (const char* axes : {"11qk", "1hqk", "b1qk", "bhqk"}) {
    for (const bool causal : {false, true}) {
      Case& biased = add("cudnn/bias");
      biased.bias = {axes};
      biased.causal = causal;
    }
  }
  for (const regard_align align : {REGARD_ALIGN_TOP_LEFT, REGARD_ALIGN_BOTTOM_RIGHT}) {
    Case& padded = add("cudnn/empty-and-uneven");
    padded.causal = true;
    padded.align = align;
    padded.batch = 4;
    padded.group = 2;
    padded.queries.lengths = {0, 150, 200, 7};
    padded.keys.lengths = {130, 0, 70, 199};
  }
  Case& padded_bias = add("cudnn/padded-bias");
  padded_bias.bias = {"bhqk"};
  padded_bias.keys.lengths = {200, 1, 77};
  padded_bias.gradients = "qkv";

  Case& float32_bias = add("cudnn/float32-bias");
  float32_bias.bias = {"1hqk"};
  float32_bias.float32_bias = true;
  float32_bias.gradients = "";

  Case& unseen = add("cudnn/unseen-keys");
  unseen.causal = true;
  unseen.align = REGARD_ALIGN_TOP_LEFT;
  unseen.skv = 520;

  Case& mixed = add("cudnn/mixed-layouts");
  mixed.q.storage = mixed.out = Storage::transposed;
  mixed.k.storage = mixed.dout.storage = Storage::padded;

  add("cudnn/side-stream").launch = Launch::late_stream;
  add("cudnn/captured").launch = Launch::replayed;
  return cases;
}

class CudnnOnGpu : public testing::TestWithParam<Case> {};

TEST_P(CudnnOnGpu, MeetsTheContract) {
  for (const regard_backend_info& info : backends()) {
    if (info.name == std::string_view("cudnn") && info.state != REGARD_ABLE) GTEST_SKIP() << info.detail;
  }
  const Report report = run_check({GetParam()}, find_targets({"cudnn"}));
  for (const Failure& failure : report.failures) ADD_FAILURE() << failure.line();
  EXPECT_EQ(report.tallies.at("cudnn").kernels.size(), GetParam().has_backward() ? 2U : 1U)
      << "each pass must run";
}

INSTANTIATE_TEST_SUITE_P(Covered, CudnnOnGpu, testing::ValuesIn(covered_cases()));

}  // namespace
}  // namespace regard::conformance
