// The fixed-point sums behind deterministic drelative_bias and dscore_floats.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <random>

#include "backends/gpu/term_kernel.hpp"

namespace regard::gpu {
namespace {

struct OneLane {
  static constexpr int wave_size = 1;
  static int thread() { return 0; }
  static auto load(const auto* from) { return *from; }
  static void store(float* to, float value) { *to = value; }
  static void atomic_add(auto* to, auto value) { *to += value; }
};

float exact_sum(const std::vector<float>& terms) {
  constexpr size_t copies = 4;
  std::array<float, copies> floats{};
  std::array<uint64_t, copies * ScatteredSums::limb_count> limbs{};
  const ScatteredSums sums{floats.data(), limbs.data(), 1, copies};
  for (int32_t spread = 0; const float term : terms) sums.add<OneLane>(0, term, spread++);
  float result = NAN;
  WriteScattered<OneLane>::run({sums, {.data = &result, .dtype = DType::float32}, {}}, 0);
  return result;
}

TEST(ScatteredSums, LoseNothingBesideTermsOfAnySizeInAnyOrder) {
  std::mt19937 random(1);
  for (int exponent = -100; exponent < 128; exponent += 3) {
    const float kept = std::ldexp(exponent % 2 == 0 ? 1.2345678F : -1.9999999F, exponent);
    std::vector<float> terms{kept, FLT_MAX, -FLT_MAX};
    for (int size = -126; size < 128; ++size) {
      terms.push_back(std::ldexp(std::uniform_real_distribution<float>(1, 1.99F)(random), size));
      terms.push_back(-terms.back());
    }
    std::ranges::shuffle(terms, random);
    EXPECT_EQ(exact_sum(terms), kept);
  }
}

TEST(ScatteredSums, KeepInfinitiesAndNaN) {
  EXPECT_EQ(exact_sum({}), 0);
  EXPECT_EQ(exact_sum({1, -infinity}), -infinity);
  EXPECT_EQ(exact_sum({FLT_MAX, FLT_MAX}), infinity);
  EXPECT_TRUE(std::isnan(exact_sum({infinity, 1, -infinity})));
  EXPECT_TRUE(std::isnan(exact_sum({1, NAN})));
}

}  // namespace
}  // namespace regard::gpu
