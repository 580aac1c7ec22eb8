// The order of work items, in sections that fit L2.
#include "backends/hopper/schedule.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace regard::hopper {
namespace {

TEST(Sections, NumberEveryItemOnceAndEachHeadsTilesInOrder) {
  std::mt19937 random(7);
  const auto up_to = [&](int32_t most) { return std::uniform_int_distribution<int32_t>(1, most)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    const SectionLimits limits{up_to(20000) - 1, up_to(8), up_to(300) - 1};
    const int32_t head_sets = up_to(70);
    const int32_t tiles = up_to(40);
    const int32_t streamed = up_to(5000) - 1;
    const auto prepared = limits.order<Divisor>(head_sets, tiles, streamed);
    const auto on_the_spot = limits.order<int32_t>(head_sets, tiles, streamed);
    std::vector<int32_t> tiles_taken(head_sets);
    for (int32_t item_id = 0; item_id < head_sets * tiles; ++item_id) {
      const auto place = prepared.find(item_id);
      ASSERT_LT(place.head, head_sets);
      ASSERT_EQ(place.rank, tiles_taken[place.head]++);
      ASSERT_EQ(place.head, on_the_spot.find(item_id).head);
      ASSERT_EQ(place.rank, on_the_spot.find(item_id).rank);
    }
    ASSERT_EQ(tiles_taken, std::vector<int32_t>(head_sets, tiles));
  }
}

TEST(Sections, FinishTheHeadsThatFitTheCacheBeforeTheNextBegin) {
  const auto sections = SectionLimits{.tokens = 3000}.order<Divisor>(7, 2, 1000);
  std::vector<int32_t> head_sets;
  head_sets.reserve(14);
  for (int32_t item_id = 0; item_id < 14; ++item_id) head_sets.push_back(sections.find(item_id).head);
  EXPECT_EQ(head_sets, (std::vector<int32_t>{0, 1, 2, 0, 1, 2, 3, 3, 4, 5, 6, 4, 5, 6}));
}

}  // namespace
}  // namespace regard::hopper
