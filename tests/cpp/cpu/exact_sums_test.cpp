#include "backends/cpu/exact_sums.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <random>

namespace regard::cpu {
namespace {

float sum_of(const std::vector<float>& terms) {
  float total = 7;
  ExactSums sums({.data = &total, .dtype = DType::float32}, {});
  for (const float term : terms) sums.add(0, 0, 0, term);
  sums.write();
  return total;
}

TEST(ExactSums, LoseNoTermBesideLargerOnes) {
  EXPECT_EQ(sum_of({}), 0);
  EXPECT_EQ(sum_of({FLT_MAX, FLT_MAX, -FLT_TRUE_MIN, -FLT_MAX, -FLT_MAX}), -FLT_TRUE_MIN);

  std::mt19937 random(1);
  std::vector<float> terms{-0.3F};
  for (int n = 0; n < 5000; ++n) {
    const float term = std::ldexp(static_cast<float>(random()), static_cast<int>(random() % 270) - 180);
    terms.insert(terms.end(), {term, -term});
  }
  std::ranges::shuffle(terms, random);
  EXPECT_EQ(sum_of(terms), -0.3F);
}

TEST(ExactSums, CarryAtEveryExponent) {
  for (int exponent = -149; exponent < 90; ++exponent) {
    for (const float sign : {1.0F, -1.0F}) {
      const float term = sign * std::ldexp(0xFFFFFF.0p0F, exponent);
      EXPECT_EQ(sum_of(std::vector<float>(2048, term)), term * 2048) << exponent;
    }
  }
}

TEST(ExactSums, TreatInfinitiesAsFloatsDo) {
  EXPECT_EQ(sum_of({FLT_MAX, FLT_MAX}), infinity);
  EXPECT_EQ(sum_of({1, -infinity, -infinity}), -infinity);
  EXPECT_TRUE(std::isnan(sum_of({infinity, -infinity})));
  EXPECT_TRUE(std::isnan(sum_of({1, NAN})));
}

}  // namespace
}  // namespace regard::cpu
