#include <gtest/gtest.h>

#include "arch/cuda/code.hpp"

namespace regard::cuda {
namespace {

TEST(CudaCode, NeedsMachineCodeOrADriverThatCanCompileItsPtx) {
  constexpr int built[] = {80, 90};
  constexpr Versions older_driver{.compiler = 13020, .driver = 13000};
  for (const int architecture : {80, 86, 89, 90})
    EXPECT_EQ(why_no_code(built, architecture, older_driver), "");
  EXPECT_EQ(why_no_code(built, 120, {.compiler = 13000, .driver = 13020}), "");
  EXPECT_EQ(
      why_no_code(built, 120, older_driver),
      "which runs only this build's PTX, but the driver is for CUDA 13.0 and cannot compile that of 13.2: "
      "update it, or add 120 to REGARD_CUDA_ARCHITECTURES");
  EXPECT_EQ(why_no_code(built, 75, older_driver), "but the kernels need sm_80 or later");
}

}  // namespace
}  // namespace regard::cuda
