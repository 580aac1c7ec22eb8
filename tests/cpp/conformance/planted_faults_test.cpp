// The check notices a library that misbehaves. The linker routes its calls through the wrappers here.
#include <gtest/gtest.h>

#include "conformance/check.hpp"

namespace regard::conformance {
namespace {

struct Fault {
  std::function<void(regard_problem&)> before = [](regard_problem&) {};
  std::function<void(const regard_outputs&)> after = [](const regard_outputs&) {};
  std::function<void(const regard_gradients&)> after_backward = [](const regard_gradients&) {};
  bool hides_errors = false;
};

Fault& planted() {
  static Fault fault;
  return fault;
}

float& element(const regard_tensor& tensor, int64_t offset) {
  return static_cast<float*>(tensor.data)[offset];
}

// What is said about the first case that matches, which must pass without the fault.
std::string verdict_on(const char* pattern, const Fault& fault) {
  static const std::vector<Case> all = standard_cases();
  const std::vector<Case> cases{matching(all, pattern).at(0)};
  const CheckOptions options{.trial = {.repeats = 1}};
  EXPECT_TRUE(run_check(cases, find_targets({"reference"}), options).passed()) << pattern;
  planted() = fault;
  const Report report = run_check(cases, find_targets({"reference"}), options);
  planted() = {};
  return report.passed() ? "passed" : report.failures.at(0).complaint;
}

void expect_complaint(const char* pattern, const Fault& fault, const char* words) {
  const std::string verdict = verdict_on(pattern, fault);
  EXPECT_NE(verdict.find(words), std::string::npos) << pattern << ": " << verdict;
}

TEST(PlantedFault, WrongSemantics) {
  expect_complaint("hard/window-ends bf16 d6 ", {[](regard_problem& p) { ++p.window_left; }}, "out[");
  expect_complaint("hard/dropout-recomputed bf16 d16", {[](regard_problem& p) { ++p.dropout_origin[3]; }},
                   "out[");
  expect_complaint("hard/negative-scale f16 d16", {[](regard_problem& p) { p.scale *= 1.05; }}, "out[");
  expect_complaint("hard/negative-scale f32 d16", {[](regard_problem& p) { p.scale *= 1.0001; }}, "out[");
  expect_complaint("hard/nan-past-length bf16 d16", {[](regard_problem& p) { p.seqlens_kv = {}; }}, "NaN");
}

TEST(PlantedFault, AnOptionThatIsIgnored) {
  const auto ignoring = [](regard_tensor regard_problem::* tensor) {
    return Fault{[tensor](regard_problem& p) { p.*tensor = {}; }};
  };
  expect_complaint("blocks/whole f32", ignoring(&regard_problem::block_indices), "out[");
  expect_complaint("relative/broadcast bf16", ignoring(&regard_problem::relative_bias), "out[");
  expect_complaint("e4m3/small", ignoring(&regard_problem::q_descale), "out[");
  expect_complaint("function/gate bf16", {[](regard_problem& p) { p.score_function = "score"; }}, "out[");
  const Fault one_percent_off{
      .after_backward = [](const regard_gradients& g) { element(g.dscore_floats, 3) *= 1.01F; }};
  expect_complaint("function/random-0 f32", one_percent_off, "dscore_floats[");
}

TEST(PlantedFault, OneWrongElementIsLocated) {
  const Fault fault{
      .after_backward = [](const regard_gradients& g) { element(g.dk, 8 * 2 * 3 + 8 + 5) += 1e-3F; }};
  expect_complaint("plain/lengths f32 d8 ", fault, "dk[b0 h1 r3 c5]");
  expect_complaint("plain/lengths f32 d8 ", fault, "1/112 bad");
}

TEST(PlantedFault, AnUnseeingRowMustBeExactlyZero) {
  const Fault fault{.after = [](const regard_outputs& o) { element(o.out, 0) = 1e-30F; }};
  expect_complaint("hard/more-queries-than-keys f32 d16", fault, "want 0 bound 0");
}

TEST(PlantedFault, StrayWrite) {
  const Fault fault{.after = [](const regard_outputs& o) { element(o.out, -1) = 0; }};
  expect_complaint("plain/lengths f32 d8 ", fault, "wrote 4 bytes outside out");
}

TEST(PlantedFault, UnrepeatableBits) {
  const Fault fault{.after = [calls = 0](const regard_outputs& o) mutable {
    if (++calls == 2) element(o.out, 0) = std::nextafter(element(o.out, 0), infinity);
  }};
  expect_complaint("plain/lengths f32 d8 ", fault, "not repeatable");
}

TEST(PlantedFault, BadCallAccepted) {
  expect_complaint("hard/more-values-than-keys f32", {.hides_errors = true}, "a bad call is accepted");
}

// Both refuse tensors on the CPU, but only hopper has promised to run such a case.
TEST(PlantedFault, ARefusalFailsWhereTheContractForbidsIt) {
  const std::vector<Case> cases = matching(standard_cases(), "plain/one-tile b?f16 d64 ");
  EXPECT_FALSE(run_check(cases, {{"hopper"}}).passed());
  EXPECT_TRUE(run_check(cases, {{"cudnn"}}).passed());
}

TEST(PlantedFault, OnlyAListedFaultIsCudnns) {
  const std::vector<Case> cases = standard_cases();
  const Case listed = matching(cases, "hard/low-scores.* 1x128").at(0);
  const std::string nan_in_dk = "dk[b0 h0 r0 c0] got nan want 0.1 bound 0.01, 9/9 bad (9 NaN)";
  const Target cudnn{"cudnn"};
  EXPECT_TRUE(cudnn.has_known_fault(listed, nan_in_dk));
  EXPECT_FALSE(
      cudnn.has_known_fault(listed, "out[b0 h0 r0 c0] got nan want 0.1 bound 0.01, 9/9 bad (9 NaN)"));
  EXPECT_FALSE(cudnn.has_known_fault(matching(cases, "plain/whole-tiles").at(0), nan_in_dk));
  EXPECT_FALSE(Target{"tile"}.has_known_fault(listed, nan_in_dk));
}

}  // namespace
}  // namespace regard::conformance

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names
extern "C" {
decltype(regard_forward) __real_regard_forward;
decltype(regard_backward) __real_regard_backward;

regard_status __wrap_regard_forward(const regard_problem* problem, const regard_outputs* outputs,
                                    const regard_execution* execution) {
  const auto& fault = regard::conformance::planted();
  regard_problem changed = *problem;
  fault.before(changed);
  const regard_status status = __real_regard_forward(&changed, outputs, execution);
  fault.after(*outputs);
  return fault.hides_errors ? REGARD_OK : status;
}

regard_status __wrap_regard_backward(const regard_problem* problem, const regard_outputs* outputs,
                                     const regard_gradients* gradients, const regard_execution* execution) {
  const regard_status status = __real_regard_backward(problem, outputs, gradients, execution);
  regard::conformance::planted().after_backward(*gradients);
  return status;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
