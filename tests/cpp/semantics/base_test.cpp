#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/view.hpp"
#include "base/workspace.hpp"

namespace regard {
namespace {

template <class T>
class HalfWidth : public testing::Test {};
using HalfTypes = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(HalfWidth, HalfTypes);

TYPED_TEST(HalfWidth, EveryValueSurvivesARoundTrip) {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const float value = TypeParam{static_cast<uint16_t>(bits)}.value();
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(TypeParam::from(value).value())) << bits;
    } else {
      ASSERT_EQ(TypeParam::from(value).bits, bits);
    }
  }
}

TYPED_TEST(HalfWidth, RoundsToNearestAndTiesToEven) {
  for (uint16_t bits = 0; TypeParam{static_cast<uint16_t>(bits + 1)}.value() < infinity; ++bits) {
    const double low = TypeParam{bits}.value();
    const auto middle = static_cast<float>((low + TypeParam{static_cast<uint16_t>(bits + 1)}.value()) / 2);
    ASSERT_EQ(TypeParam::from(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(TypeParam::from(middle).bits, bits + bits % 2);
    ASSERT_EQ(TypeParam::from(std::nextafter(middle, infinity)).bits, bits + 1);
    ASSERT_EQ(TypeParam::from(-middle).bits, 0x8000 + bits + bits % 2);
  }
}

TYPED_TEST(HalfWidth, KeepsANanWhosePayloadIsInTheLowBits) {
  EXPECT_TRUE(std::isnan(TypeParam::from(bits_as<float>(0x7F800001U)).value()));
}

TEST(Float8, HasTheValuesOfE4m3) {
  for (int code = 0; code < 0x7F; ++code) {
    const float value = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    ASSERT_EQ(Float8{static_cast<uint8_t>(code)}.value(), value);
    ASSERT_EQ(Float8{static_cast<uint8_t>(code + 0x80)}.value(), -value);
    ASSERT_EQ(Float8::from(value).bits, code);
  }
  EXPECT_TRUE(std::isnan(Float8{0x7F}.value()) && std::isnan(Float8{0xFF}.value()));
  EXPECT_EQ(Float8::from(-infinity).value(), -448);
}

TEST(Float16, HasIeeeValues) {
  EXPECT_EQ(Float16{0x0001}.value(), 0x1p-24F);
  EXPECT_EQ(Float16{0x3C00}.value(), 1);
  EXPECT_EQ(Float16{0xFBFF}.value(), -65504);
  EXPECT_EQ(Float16::from(65519).value(), 65504);
  EXPECT_EQ(Float16::from(65520).value(), infinity);
}

TEST(CeilDiv, DoesNotOverflow) {
  EXPECT_EQ(ceil_div(0, 128), 0);
  EXPECT_EQ(ceil_div(128, 128), 1);
  EXPECT_EQ(ceil_div(INT32_MAX, 128), 1 << 24);
}

TEST(IndexView, ReadsBothWidthsThroughAnyStride) {
  const int32_t narrow[] = {1, 2, 3, 4};
  const int64_t wide[] = {1, int64_t{1} << 40, 3, 4};
  EXPECT_EQ((IndexView{narrow + 3, -2, -1, DType::int32}(1, 1)), 1);
  EXPECT_EQ((IndexView{wide, 2, 1, DType::int64}(0, 1)), int64_t{1} << 40);
}

TEST(Workspace, WhatItMeasuresHoldsWhatItHandsOutAtAnyAlignment) {
  Workspace measure;
  measure.take<float>(3);
  measure.take<int64_t>(100);
  std::vector<std::byte> memory(measure.bytes_needed() + Workspace::alignment);
  for (size_t skew = 0; skew < Workspace::alignment; skew += REGARD_WORKSPACE_ALIGNMENT) {
    Workspace workspace(memory.data() + skew);
    const auto first = reinterpret_cast<uintptr_t>(workspace.take<float>(3));
    const auto second = reinterpret_cast<uintptr_t>(workspace.take<int64_t>(100));
    EXPECT_EQ(first % Workspace::alignment, 0U);
    EXPECT_GE(second, first + 3 * sizeof(float));
    EXPECT_LE(second + 100 * sizeof(int64_t),
              reinterpret_cast<uintptr_t>(&memory[skew]) + measure.bytes_needed());
  }
}

}  // namespace
}  // namespace regard
