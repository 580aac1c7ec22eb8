// The short back end, as the emulator runs it.
#include <algorithm>

#include "base/error.hpp"
#include "capi/small_call.hpp"
#include "conformance/expect_conformance.hpp"

namespace regard::conformance {
namespace {

constexpr regard_device emulator{REGARD_DEVICE_CPU, 0};

TEST(Short, HasNoKernelThatIsWrongOrNeverChosen) {
  for (const DType type : {DType::float16, DType::bfloat16}) {
    for (const int dim : {32, 64, 96, 128}) {
      // Seven tiles of keys take forward through each of its widths.
      const Case spec{.kind = "short/kernel", .dtype = type, .heads = 1, .sq = 19, .skv = 100, .dim = dim};
      const Report report = expect_conformance({spec}, find_targets({"short:"}));
      for (const char* pass : {"forward", "backward"}) {
        const std::string kernel = sentence("short_", pass, '_', name_of(type), '_', dim);
        EXPECT_TRUE(report.tallies.at("short").kernels.contains(kernel)) << kernel;
      }
    }
  }
}

TEST(Short, PassesItsCasesHoweverTheyAreDivided) {
  const std::vector<Case> cases = matching(standard_cases(), "^short/");
  for (const auto& [target, tally] : expect_conformance(cases, find_targets({"short"})).tallies)
    EXPECT_EQ(tally.passed, std::ssize(cases)) << target;
}

TEST(Short, PassesTheOtherCasesThatItTakes) {
  // The cases run side by side, so one would meet another's pending error.
  const test::ScopedVariable at_once("REGARD_CHECK", "1");
  expect_conformance(within_budget(matching(standard_cases(), "^(plain|option|hard)/.* b?f16 "), 6e8),
                     find_targets({"short:"}));
}

void expect_right_gradients(const Case& spec, const char* forward, const char* backward) {
  const Inputs inputs(spec);
  const std::unique_ptr<Device> device = open_device(emulator);
  Resident resident(inputs, *device);
  for (const auto& [pass, backend] : {std::pair(Pass::forward, forward), {Pass::backward, backward}}) {
    resident.reserve(pass, resident.plan(pass, {backend}).workspace_bytes);
    resident.poison_outputs(pass);
    resident.launch(pass, {backend});
  }
  const ByField<Expected> expected = expect(inputs);
  for (const Field field : results_of(spec, Pass::backward)) {
    EXPECT_EQ(compare(spec, field, expected[field], resident.fetch(field)).complaint, "")
        << name_of(spec) << ": " << forward << ", then " << backward;
  }
}

TEST(Short, SharesItsStatsWithTileBesideHugeScores) {
  const std::vector<Case> cases = matching(
      standard_cases(), "^hard/(lowest-bias|bias-1e9|huge-bias|huge-score|masked-row) bf16 d(8|64) ");
  int paired = 0;
  for (const Case& spec : cases) {
    if (spec.skv > 16) continue;
    expect_right_gradients(spec, "short", "tile");
    expect_right_gradients(spec, "tile", "short");
    ++paired;
  }
  EXPECT_GE(paired, 5);
}

// The code of its refusal, which is empty where it is willing.
std::string refusal_of(const Case& spec, Pass pass, const Setting& setting = {}) {
  const std::vector<regard_verdict> verdicts = verdicts_on(Arguments(spec, emulator), pass, setting);
  const auto verdict = std::ranges::find(verdicts, std::string_view("short"), &regard_verdict::backend);
  return verdict->state == REGARD_REFUSED ? verdict->code : "";
}

TEST(Short, RefusesWhatItsKernelsCannotDo) {
  const Setting named{"short"};
  EXPECT_EQ(refusal_of({.sq = 64, .skv = 64, .dim = 136}, Pass::forward, named), "head_dim");
  EXPECT_EQ(refusal_of({.sq = 64, .skv = 0}, Pass::forward, named), "size");
  EXPECT_EQ(refusal_of({.sq = 64, .skv = 128, .dim = 128}, Pass::backward, named), "");
  EXPECT_EQ(refusal_of({.sq = 64, .skv = 129, .dim = 128}, Pass::backward, named), "size");
  EXPECT_EQ(refusal_of({.sq = 64, .skv = 64, .softcap = 30}, Pass::forward, named), "option");
  EXPECT_EQ(refusal_of({.batch = 2, .sq = 64, .skv = 64, .bias = {"bhqk"}}, Pass::backward, named), "option");
  // The sum of this bias's gradient would fill shared memory.
  EXPECT_EQ(refusal_of({.sq = 1024, .skv = 64, .bias = {"1hqk"}}, Pass::backward, named), "size");
}

TEST(Short, LeavesToOthersWhatTheyDoBetterUnlessItIsNamed) {
  const Case decode{.batch = 4096, .sq = 1, .skv = 64};
  const Case longer{.batch = 4096, .sq = 400, .skv = 400};
  for (const Case& spec : {decode, longer}) {
    EXPECT_EQ(refusal_of(spec, Pass::forward), "size");
    EXPECT_EQ(refusal_of(spec, Pass::forward, {"short"}), "");
  }
  const Case prompt{.batch = 16, .sq = 4096, .skv = 77};
  EXPECT_EQ(refusal_of(prompt, Pass::forward), "");
  EXPECT_EQ(refusal_of(prompt, Pass::backward), "size");
  const Case frames{.batch = 4096, .sq = 16, .skv = 16};
  EXPECT_EQ(refusal_of(frames, Pass::forward), "");
  EXPECT_EQ(refusal_of(frames, Pass::backward), "");
}

// Or a request's bits would depend on how much room its batch has.
TEST(Short, LeavesDeterministicRequestsOfVaryingLengthToOthers) {
  Case spec{.batch = 4096, .sq = 32, .skv = 32};
  spec.queries.lengths = spec.keys.lengths = std::vector<int64_t>(spec.batch, 20);
  EXPECT_EQ(refusal_of(spec, Pass::forward), "");
  EXPECT_EQ(refusal_of(spec, Pass::forward, {.deterministic = true}), "option");
}

}  // namespace
}  // namespace regard::conformance
