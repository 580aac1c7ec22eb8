// The swizzle and wgmma's matrix descriptors, against a model of how the hardware reads them.
#include "arch/cuda/sm90/layout.hpp"

#include <gtest/gtest.h>

#include <set>

namespace regard::sm90 {
namespace {

// Where wgmma reads an operand's element, by the PTX manual's canonical layouts for a 128-byte swizzle.
uint32_t address_read(uint64_t descriptor, bool transposed, uint32_t across, uint32_t depth) {
  const auto field = [&](int first_bit) {
    return static_cast<uint32_t>(descriptor >> first_bit & 0x3FFF) * 16;
  };
  EXPECT_EQ(descriptor >> 62, 1U);
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);
  const uint32_t address =
      field(0) + (transposed ? across / 64 * leading + across % 64 * 2 + depth / 8 * stride + depth % 8 * 128
                             : across / 8 * stride + across % 8 * 128 + depth * 2);
  return address ^ (address >> 3 & 0x70);
}

template <int Rows>
void expect_descriptors_to_find_every_element(uint32_t columns, uint32_t start) {
  std::set<uint32_t> offsets;
  for (uint32_t row = 0; row < Rows; ++row) {
    for (uint32_t column = 0; column < columns; ++column) {
      const uint32_t offset = swizzled_offset(Rows, row, column);
      offsets.insert(offset);
      const auto by_columns =
          SharedOperand<Rows, Depth::columns>{start}.descriptor(static_cast<int>(column / 16));
      const auto by_rows = SharedOperand<Rows, Depth::rows>{start}.descriptor(static_cast<int>(row / 16));
      ASSERT_EQ(address_read(by_columns, false, row, column % 16), start + offset);
      ASSERT_EQ(address_read(by_rows, true, column, row % 16), start + offset);
    }
  }
  EXPECT_EQ(offsets.size(), Rows * columns);
  EXPECT_EQ(*offsets.rbegin(), (Rows * columns - 1) * element_bytes);
}

TEST(Layout, DescriptorsFindEveryElementAlongBothAxes) {
  expect_descriptors_to_find_every_element<64>(64, 0);
  expect_descriptors_to_find_every_element<80>(256, 5 * 1024);
  expect_descriptors_to_find_every_element<128>(128, 190 * 1024);
}

struct TwoPanels {
  static constexpr int rows = 64;
  static constexpr int panels = 2;
};

TEST(Layout, StackedTilesReadAsOne) {
  constexpr uint32_t tile_bytes = TwoPanels::rows * TwoPanels::panels * panel_row_bytes;
  for (uint32_t row = 0; row < 2 * TwoPanels::rows; ++row) {
    const uint64_t descriptor = StackedOperand<TwoPanels>{1024}.descriptor(static_cast<int>(row / 16));
    EXPECT_EQ(address_read(descriptor, true, 21, row % 16),
              1024 + row / 64 * tile_bytes + swizzled_offset(64, row % 64, 21));
  }
}

TEST(Layout, EightRowsOfAColumnLieInDifferentBanks) {
  for (uint32_t column = 0; column < 128; column += 8) {
    std::set<uint32_t> banks;
    for (uint32_t row = 8; row < 16; ++row) banks.insert(swizzled_offset(64, row, column) / 16 % 8);
    EXPECT_EQ(banks.size(), 8U);
  }
}

}  // namespace
}  // namespace regard::sm90
