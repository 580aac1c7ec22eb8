#include "backends/hopper/estimates.hpp"

#include <gtest/gtest.h>

namespace regard::hopper {
namespace {

int32_t parts_for(int32_t batch, int32_t tokens, int32_t kv_heads, int32_t group,
                  const Tiling& tiling = {.job = Job::dkdv, .groups = 2}) {
  const Side side{tokens, tokens, tokens};
  Problem problem{
      .batch = batch, .heads = kv_heads * group, .kv_heads = kv_heads, .queries = side, .keys = side};
  problem.group = group;
  return parts_of_group(problem, tiling, 132);
}

TEST(PartsOfGroup, KeepAGroupWholeWhereItsTilesFillTheGpu) {
  EXPECT_EQ(parts_for(16, 4096, 8, 4), 1);
  EXPECT_EQ(parts_for(1, 128 * 66, 2, 8), 1);
}

TEST(PartsOfGroup, DivideItWhereMultiprocessorsWouldIdle) {
  EXPECT_EQ(parts_for(1, 1024, 1, 6), 6);
  EXPECT_EQ(parts_for(1, 128 * 99, 2, 8), 2);  // one and a half tiles for each become three halves
}

TEST(PartsOfGroup, AreNeverMoreForAPair) {
  const Tiling pair{.job = Job::dkdv, .groups = 1, .pipelining = paired};
  EXPECT_EQ(parts_for(1, 3000, 1, 8, pair), parts_for(1, 3000, 1, 8));
  EXPECT_EQ(parts_for(1, 64 * 132, 1, 8, pair), 1);
  EXPECT_EQ(parts_for(1, 64 * 132, 1, 8), 2);
}

TEST(PartsOfGroup, TakeEmptyCalls) {
  EXPECT_EQ(parts_for(0, 1024, 1, 6), 1);
  EXPECT_EQ(parts_for(1, 0, 1, 6), 1);
}

}  // namespace
}  // namespace regard::hopper
