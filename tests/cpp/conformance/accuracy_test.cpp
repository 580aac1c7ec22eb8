// The accuracy rule admits a correct fused kernel, and no kernel that cuts a corner.
#include <gtest/gtest.h>

#include "conformance/cases/cases.hpp"
#include "conformance/compare.hpp"
#include "conformance/fused_model.hpp"

namespace regard::conformance {
namespace {

std::string complaints_about(const Case& spec, Shortcut shortcut) {
  const Inputs inputs(spec);
  const ByField<Expected> expected = expect(inputs);
  const ByField<Tensor> results = run_fused_model(inputs, shortcut);
  std::string complaints;
  for (const Field field : result_fields) {
    if (results[field].given()) complaints += compare(spec, field, expected[field], results[field]).complaint;
  }
  return complaints;
}

TEST(Accuracy, AdmitsACorrectFusedKernel) {
  // The model knows nothing of bad calls, NaN or score functions.
  const std::vector<Case> cases = matching(standard_cases(), "^(?!.*(/bad-|/nan-|/more-values|function/))");
  for (const Case& spec : within_budget(cases, 3e8)) {
    EXPECT_EQ(complaints_about(spec, Shortcut::none), "") << name_of(spec);
  }
}

// There the baseline is exact and dq and dk are 0, so only the floor stands between a kernel and failure.
TEST(Accuracy, AdmitsACorrectFusedKernelWithOneKey) {
  for (const DType type : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const double dropout : {0.0, 0.3}) {
      const Case spec{.dtype = type, .sq = 100, .skv = 1, .dim = 128, .bias = {"1111"}, .dropout = dropout};
      EXPECT_EQ(complaints_about(spec, Shortcut::none), "") << name_of(spec);
    }
  }
}

TEST(Accuracy, CatchesShortcuts) {
  const std::pair<Shortcut, const char*> exposed_by[] = {
      {Shortcut::truncated_weights, "hard/truncation bf16 d32"},
      {Shortcut::narrow_sums, "hard/truncation f16 d32"},
      {Shortcut::tf32_scores, "plain/dim f32 d32 "},
      {Shortcut::rough_exp, "plain/dim f32 d32 "},
      {Shortcut::lse_for_backward, "hard/bias-1e9 bf16 d8 "},
      {Shortcut::stale_sum, "plain/dim f16 d32 "}};
  const std::vector<Case> cases = standard_cases();
  for (const auto& [shortcut, pattern] : exposed_by) {
    const Case spec = matching(cases, pattern).at(0);
    EXPECT_EQ(complaints_about(spec, Shortcut::none), "") << pattern;
    EXPECT_NE(complaints_about(spec, shortcut), "") << pattern;
  }
}

TEST(Accuracy, AdmitsCorrectEightBitKernels) {
  const char* hard = "^(e4m3|8bit)/(one-key|outlier|peaked|rising|mean-in|whole-range|softcap|sinks)";
  for (Case spec : matching(standard_cases(), hard)) {
    spec.sq = 6;  // the model is scalar code
    EXPECT_EQ(complaints_about(spec, Shortcut::none), "") << name_of(spec);
  }
}

TEST(Accuracy, CatchesShortcutsInEightBits) {
  const std::pair<Shortcut, const char*> exposed_by[] = {{Shortcut::never_promoted, "e4m3/131072-keys"},
                                                         {Shortcut::never_promoted, "8bit/131072-keys"},
                                                         {Shortcut::uncentred_keys, "8bit/mean-in-k"}};
  for (const auto& [shortcut, pattern] : exposed_by) {
    Case spec = matching(standard_cases(), pattern).at(0);
    spec.sq = std::min(spec.sq, 1 + 20'000 / spec.skv);  // the model is scalar code
    spec.dim_v = 16;
    EXPECT_EQ(complaints_about(spec, Shortcut::none), "") << pattern;
    EXPECT_NE(complaints_about(spec, shortcut), "") << pattern;
  }
}

TEST(Accuracy, IsTwiceOrThriceTheBaselinePlusTheFloor) {
  const Evidence evidence{.exact = {4, -1}, .baseline = {4, -1.125F}, .carried = {0, 0}};
  EXPECT_DOUBLE_EQ(bound_of(Field::out, DType::bfloat16, evidence).at(4), 2 * 0.125 + 4 * 0x1p-8);
  EXPECT_DOUBLE_EQ(bound_of(Field::dv, DType::float16, evidence).at(4), 3 * 0.125 + 4 * 0x1p-11 + 0x1p-25);
}

TEST(Accuracy, OneHugeLseDoesNotExcuseTheOthers) {
  const Evidence evidence{.exact = {-1e9 + 2, 1}, .baseline = {-1e9F, 1}, .carried = {0, 0}};
  const Bound bound = bound_of(Field::lse, DType::float32, evidence);
  EXPECT_GT(bound.at(-1e9), 64);
  EXPECT_LT(bound.at(1), 1e-6);
}

// Values worked out by hand, so that the exact evaluation rests on more than agreement with the library.
TEST(Exact, WindowAveragesItsKeys) {
  const Inputs inputs(matching(standard_cases(), "hard/window-ends f32 d6 ").at(0));
  const ByField<Expected> expected = expect(inputs);
  const std::vector<double>& out = expected[Field::out].values;
  EXPECT_EQ(std::vector(out.begin() + 30, out.begin() + 36),
            (std::vector<double>{0, 0, 0.25, 0.25, 0.25, 0.25}));
  EXPECT_DOUBLE_EQ(expected[Field::lse].values[5], std::log(4));
}

}  // namespace
}  // namespace regard::conformance
