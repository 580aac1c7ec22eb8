#include "backends/hopper/schedule.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace regard::hopper {
namespace {

TEST(Sections, GiveEveryItemOneTicketAndEachUnitItsTilesInTurn) {
  std::mt19937 random(7);
  const auto up_to = [&](int32_t most) { return std::uniform_int_distribution<int32_t>(1, most)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    const SectionLimits limits{up_to(20000) - 1, up_to(8), up_to(300) - 1};
    const int32_t units = up_to(70);
    const int32_t tiles = up_to(40);
    const int32_t streamed = up_to(5000) - 1;
    const Sections<Divisor> prepared(limits, units, tiles, streamed);
    const Sections<int32_t> on_the_spot(limits, units, tiles, streamed);
    std::vector<int32_t> turns_taken(units);
    for (int32_t ticket = 0; ticket < units * tiles; ++ticket) {
      const Place place = prepared.find(ticket);
      ASSERT_LT(place.unit, units);
      ASSERT_EQ(place.turn, turns_taken[place.unit]++);
      ASSERT_EQ(place.unit, on_the_spot.find(ticket).unit);
      ASSERT_EQ(place.turn, on_the_spot.find(ticket).turn);
    }
    ASSERT_EQ(turns_taken, std::vector<int32_t>(units, tiles));
  }
}

TEST(Sections, FinishTheUnitsThatFitTheCacheBeforeTheNextBegin) {
  const Sections<Divisor> sections({.tokens = 3000}, 7, 2, 1000);
  std::vector<int32_t> units;
  units.reserve(14);
  for (int32_t ticket = 0; ticket < 14; ++ticket) units.push_back(sections.find(ticket).unit);
  EXPECT_EQ(units, (std::vector<int32_t>{0, 1, 2, 0, 1, 2, 3, 3, 4, 5, 6, 4, 5, 6}));
}

}  // namespace
}  // namespace regard::hopper
