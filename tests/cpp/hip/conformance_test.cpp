// `regard check` on the stand-in's GPUs: the whole host side, and the kernels with each generation's layout.
#include <algorithm>

#include "conformance/expect_conformance.hpp"
#include "hip/stand_in.hpp"

namespace regard::conformance {
namespace {

// A build for AMD GPUs gets a longer test than every run of CI can afford.
constexpr double budget = REGARD_WITH_TILE_HIP ? 2e9 : 4e8;

// What the budget would leave out. Only on a GPU do bad indices, streams and graphs get as far as a kernel.
constexpr std::array also_needed{"^option/bad-lengths b?f16 ",
                                 "^option/bad-offsets b?f16 ",
                                 "^option/bad-pages b?f16 ",
                                 "^option/bad-segments b?f16 ",
                                 "^hard/other-stream b?f16 ",
                                 "^hard/dropout-replayed b?f16 ",
                                 "^decode/paged b?f16 ",
                                 "^plain/\\S* b?f16 d256 ",
                                 "^option/bias-hides f32 ",
                                 "^option/dropout f32 ",
                                 "^cache/e4m3-decode bf16 ",
                                 "^cache/e4m3-every-value bf16 ",
                                 "^tangent/one-input b?f16 .*tangents=k",
                                 "^tangent/one-key f32 "};

void expect_conformance_of(int device) {
  const std::vector<Case> all = standard_cases(device);  // as a seed, so each has its own sizes and data
  std::vector<Case> cases = within_budget(matching(all, " b?f16 "), budget);
  // A float32 product is six of bfloat16, which a case's cost does not count.
  std::ranges::copy(within_budget(matching(all, " f32 "), budget / 12), std::back_inserter(cases));
  std::erase_if(cases, [](const Case& spec) { return spec.needs == Needs::second_gpu; });
  for (const char* pattern : also_needed) {
    const std::vector<Case> found = matching(all, pattern);
    ASSERT_FALSE(found.empty()) << pattern;
    cases.push_back(std::ranges::min(found, {}, cost_of));
  }
  const regard_device gpu{REGARD_DEVICE_HIP, device};
  expect_conformance(cases, {{"tile", gpu}, {"decode:split", gpu}});
}

TEST(HipConformance, HoldsOnCdna) { expect_conformance_of(stand_in::gfx942); }
TEST(HipConformance, HoldsOnRdna3) { expect_conformance_of(stand_in::gfx1100); }
TEST(HipConformance, HoldsOnRdna4) { expect_conformance_of(stand_in::gfx1100_as_rdna4); }

}  // namespace
}  // namespace regard::conformance
