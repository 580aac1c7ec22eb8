// The cases, on each back end that this machine can run.
#include "conformance/expect_conformance.hpp"

namespace regard::conformance {
namespace {

#if defined(__SANITIZE_ADDRESS__) || REGARD_UNDER_EMULATION
constexpr bool slow_build = true;
#else
constexpr bool slow_build = false;
#endif

std::vector<Case> cases_for(const std::string& backend) {
  if (slow_build) return within_budget(standard_cases(), REGARD_UNDER_EMULATION ? 1e8 : 6e8);
  if (backend == "cudnn")
    return matching(standard_cases(), "^plain/(whole-tiles|grouped) b?f16 d128");  // seconds for each plan
  return backend == "reference" ? within_budget(standard_cases(), 3e9) : standard_cases();
}

class Conformance : public testing::TestWithParam<std::string> {};

TEST_P(Conformance, HoldsForEveryVariant) {
  for (const regard_backend_info& info : describe_backends()) {
    if (info.name != GetParam()) continue;
    if (info.state != REGARD_ABLE) GTEST_SKIP() << info.name << " cannot run here: " << info.detail;
    std::vector<Target> targets = find_targets({GetParam()});
    // The dispatcher's own choice may pair kernels from different back ends.
    if (GetParam() == "tile" && !info.experimental) targets.push_back(find_targets({"auto"}).front());
    expect_conformance(cases_for(GetParam()), targets);
    return;
  }
  FAIL() << "there is no such back end";
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         testing::Values("reference", "cpu", "short", "decode", "tile", "hopper", "cudnn"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace regard::conformance
