// The real HIP runtime, with its GPUs hidden if it has any.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "capi/small_call.hpp"
#include "hip/hip_call.hpp"

namespace regard::test {
namespace {

TEST(RealHipRuntime, IsOpenedOnlyForHipCallsAndReportsThatThereIsNoDevice) {
  const auto is_loaded = [] { return dlopen("libamdhip64.so", RTLD_LAZY | RTLD_NOLOAD) != nullptr; };
  const ScopedVariable hidden("HIP_VISIBLE_DEVICES", "-1");
  SmallCall on_cpu;
  on_cpu.problem.backend = "reference";
  ASSERT_EQ(on_cpu.forward(), REGARD_OK);
  EXPECT_FALSE(is_loaded());

  const HipCall call(0);
  EXPECT_EQ(call.tile_verdict().state, REGARD_NO_DEVICE);
  EXPECT_TRUE(is_loaded());
  EXPECT_EQ(call.run(nullptr), REGARD_UNSUPPORTED);
  EXPECT_STREQ(regard_last_error(), "the back end tile cannot run this call: HIP finds no AMD GPU");
}

}  // namespace
}  // namespace regard::test
