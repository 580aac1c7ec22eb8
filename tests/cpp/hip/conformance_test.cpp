// `regard check` on the stand-in's GPUs: the whole host side, and the kernels with each generation's layout.
#include <algorithm>

#include "conformance/expect_conformance.hpp"
#include "hip/stand_in.hpp"

namespace regard::conformance {
namespace {

// A build for AMD GPUs gets a longer test than every run of CI can afford.
constexpr double budget = REGARD_WITH_TILE_HIP ? 3e9 : 4e8;

// What the budget would leave out. Only on a GPU do bad indices, streams and graphs get as far as a kernel.
constexpr std::array also_needed{"^option/bad-lengths \\w*16 ", "^option/bad-offsets \\w*16 ",
                                 "^option/bad-pages \\w*16 ",   "^option/bad-segments \\w*16 ",
                                 "^hard/other-stream \\w*16 ",  "^hard/dropout-replayed \\w*16 ",
                                 "^decode/paged \\w*16 ",       "^plain/\\S* \\w*16 d256 ",
                                 "^option/bias-hides f32 ",     "^option/dropout f32 "};

void expect_conformance_of(int device) {
  const std::vector<Case> all = standard_cases(device);  // as a seed, so each has its own sizes and data
  std::vector<Case> cases = all;
  // A float32 product is six of bfloat16, which a case's cost does not count.
  std::erase_if(cases, [](const Case& spec) {
    return spec.needs == Needs::second_gpu || (spec.dtype == DType::float32 && !REGARD_WITH_TILE_HIP);
  });
  cases = within_budget(cases, budget);
  for (const char* pattern : also_needed) {
    const std::vector<Case> found = matching(all, pattern);
    ASSERT_FALSE(found.empty()) << pattern;
    cases.push_back(std::ranges::min(found, {}, cost_of));
  }
  const regard_device gpu{REGARD_DEVICE_HIP, device};
  expect_conformance(cases, {{"tile", gpu}, {"tile:decode_split", gpu}});
}

TEST(HipConformance, HoldsOnCdna) { expect_conformance_of(stand_in::gfx942); }
TEST(HipConformance, HoldsOnRdna3) { expect_conformance_of(stand_in::gfx1100); }
TEST(HipConformance, HoldsOnRdna4) { expect_conformance_of(stand_in::gfx1100_as_rdna4); }

}  // namespace
}  // namespace regard::conformance
