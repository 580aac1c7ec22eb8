// The tile and decode kernels, as the emulator runs them.
#include <algorithm>

#include "backends/tile/selection.hpp"
#include "base/error.hpp"
#include "capi/small_call.hpp"
#include "conformance/expect_conformance.hpp"

namespace regard::tile {
namespace {

using namespace conformance;

constexpr Instance instances[] = {REGARD_TILE_INSTANCES(REGARD_TILE_INSTANCE)};

// Two strips and two steps, the second of each part filled.
Case case_for(const Config& config) {
  constexpr int beyond_whole_dims = 264;
  Case spec{.kind = describe(config),
            .dtype = config.type,
            .heads = 1,
            .sq = 131,
            .skv = 140,
            .dim = config.pieced() && config.job != Job::dbias && !config.has_tangents() ? beyond_whole_dims
                                                                                         : config.dim};
  if (config.does(Job::out)) spec.gradients = "";
  if (config.does(Job::dq) && !config.owns_keys()) spec.gradients = "q";
  if (config.does(Job::dbias)) spec.bias = {"11qk"};
  if (config.has_tangents()) spec.tangents = "qkvb";
  if (config.has_function()) {
    spec.function("tanh", spec.function("score"));
    spec.sq = 35;
    spec.skv = 40;
    spec.dim = 72;
  }
  return spec;
}

TEST(EmulatedTile, HasNoKernelThatIsWrongOrNeverChosen) {
  for (const Instance& instance : instances) {
    const Config& config = instance.config;
    // A wide kernel with two stages comes before this one where there is room.
    const bool is_fallback = config.is_wide() && config.resident_blocks > 1;
    const std::vector<Target> targets = find_targets({config.general() ? "tile:general"
                                                      : is_fallback    ? "tile:compact"
                                                                       : "tile:"});
    const Report report = expect_conformance({case_for(config)}, targets);
    const auto names_it = [&](const auto& kernels) {
      return kernels.first.find(sentence(", ", describe(config))) != std::string::npos;
    };
    EXPECT_TRUE(std::ranges::any_of(report.tallies.at(targets[0].name).kernels, names_it)) << instance.name;
  }
}

TEST(EmulatedTile, PassesTheCases) {
  // The cases run side by side, so one would meet another's pending error.
  const test::ScopedVariable at_once("REGARD_CHECK", "1");
  expect_conformance(within_budget(standard_cases(), 7e9), find_targets({"tile:"}));
}

TEST(EmulatedTile, FitsWideHeadsInCompactSharedMemory) {
  std::vector<Case> cases = matching(standard_cases(), "^plain/dim");
  std::erase_if(cases, [](const Case& spec) { return spec.dim * size_of(spec.dtype) <= 256; });
  expect_conformance(within_budget(cases, 6e8), find_targets({"tile:compact"}));
}

TEST(EmulatedTile, DecodesWithKeysSplitAndWhole) {
  expect_conformance(
      within_budget(matching(standard_cases(), "^(decode/|step/drafts|padding/(paged-)?decode).* b?f16 "),
                    4e9),
      find_targets({"decode:split", "decode:unsplit"}));
}

TEST(EmulatedTile, DecodesSmallerCaches) {
  expect_conformance(within_budget(matching(standard_cases(), "^cache/.* b?f16 "), 3e9),
                     find_targets({"decode:split", "decode:unsplit"}));
}

TEST(EmulatedTile, DecodesShortPrefills) {
  const std::vector<Case> cases = matching(standard_cases(), "^decode/short-prefill b?f16 d64");
  const Report report = expect_conformance(cases, find_targets({"decode:split"}));
  EXPECT_EQ(report.tallies.at("decode:split").passed, std::ssize(cases));
}

}  // namespace
}  // namespace regard::tile
