// AMD's stand-ins for <math.h>, compiled for the host.
#include "arch/hip/elementary.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace regard::hip {
namespace {

TEST(Elementary, AgreesWithTheStandardLibrary) {
  std::mt19937 random(1);
  const auto number = [&](int most_exponent) {
    return std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random),
                      std::uniform_int_distribution<int>(-most_exponent, most_exponent)(random));
  };
  for (int n = 0; n < 2000; ++n) {
    const float a = number(16);
    EXPECT_NEAR(Elementary::sin(a), std::sin(double{a}), 1e-7) << a;
    EXPECT_NEAR(Elementary::cos(a), std::cos(double{a}), 1e-7) << a;
    EXPECT_NEAR(Elementary::erf(a), std::erf(double{a}), 3e-7 * std::abs(std::erf(a))) << a;
    const float base = std::abs(number(4));
    const float power = number(2);
    EXPECT_NEAR(Elementary::pow(base, power) / std::pow(double{base}, double{power}), 1, 4e-6);
    const float dividend = number(120);
    const float divisor = number(120);
    EXPECT_EQ(Elementary::fmod(dividend, divisor), std::fmod(dividend, divisor));
  }
}

TEST(Elementary, KeepsTheSpecialValues) {
  EXPECT_FLOAT_EQ(Elementary::pow(-2, 3), -8);
  EXPECT_FLOAT_EQ(Elementary::pow(-2, -2), 0.25F);
  EXPECT_EQ(Elementary::pow(0, 0), 1);
  EXPECT_EQ(Elementary::pow(0, 2), 0);
  EXPECT_EQ(Elementary::pow(-1, -infinity), 1);
  EXPECT_EQ(Elementary::pow(-infinity, 0.5F), infinity);
  EXPECT_EQ(Elementary::pow(-infinity, -0.5F), 0);
  EXPECT_EQ(Elementary::fmod(-3, infinity), -3);
  EXPECT_EQ(Elementary::erf(-infinity), -1);
  for (const float result : {Elementary::pow(-2, 0.5F), Elementary::fmod(1, 0), Elementary::fmod(infinity, 2),
                             Elementary::sin(infinity), Elementary::erf(NAN)})
    EXPECT_TRUE(std::isnan(result));
}

}  // namespace
}  // namespace regard::hip
