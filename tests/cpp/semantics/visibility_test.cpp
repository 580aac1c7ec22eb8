// The intervals that kernels skip tiles by, against the contract's element test.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "semantics/resolve_segments.hpp"

namespace regard {
namespace {

constexpr int64_t reaches[] = {0, 1, 4, INT32_MAX, Band::open};

bool visible(Band band, int64_t shift, int64_t i, int64_t j) {
  return i + shift - band.left <= j && j <= i + shift + band.right;
}

void expect_sights_agree(Band band, int32_t shift) {
  const Sequence sequence{.queries = {.length = 7}, .keys = {.length = 9}, .shift = shift};
  const BandMask band_mask = sequence.keys_seen(band);
  for (int32_t j = 0; j < 9; ++j) {
    for (int32_t first = 0; first < 7; ++first) {
      ASSERT_EQ(sequence.queries_seeing(band).of(j).contains(first), visible(band, shift, first, j));
      ASSERT_EQ(band_mask.of(first).contains(j), visible(band, shift, first, j));
      int seeing = 0;
      for (int32_t last = first; last < 7; ++last) {
        seeing += visible(band, shift, last, j) ? 1 : 0;
        ASSERT_EQ(band_mask.of_any({first, last + 1}).contains(j), seeing > 0);
        ASSERT_EQ(band_mask.of_all({first, last + 1}).contains(j), seeing == last + 1 - first);
      }
    }
  }
}

TEST(BandMask, IntervalsHoldExactlyTheVisibleTokens) {
  for (const int64_t left : reaches) {
    for (const int64_t right : reaches) {
      for (const int32_t shift : {-INT32_MAX, -8, -3, 0, 2, 10, INT32_MAX}) {
        SCOPED_TRACE(testing::Message() << "window " << left << ", " << right << "; shift " << shift);
        expect_sights_agree({left, right}, shift);
      }
    }
  }
}

TEST(Interval, KnowsWhichTilesItTouchesAndCovers) {
  for (int n = 0; n < 14 * 14; ++n) {
    const Interval interval{n / 14, n % 14};
    for (int32_t tile = 0; tile < 5; ++tile) {
      const int32_t shared = (interval & Interval{4 * tile, 4 * tile + 4}).size();
      ASSERT_EQ(interval.tiles_touched(4).contains(tile), shared > 0);
      ASSERT_EQ(interval.tiles_covered(4).contains(tile), shared == 4);
    }
  }
}

TEST(Span, StaysInsideTheTensorWhateverTheIndicesHold) {
  constexpr int64_t values[] = {INT64_MIN, -1, 0, 3, 10, 11, int64_t{1} << 32, INT64_MAX};
  for (int n = 0; n < 8 * 8 * 8; ++n) {
    const int64_t offsets[] = {values[n % 8], values[n / 8 % 8]};
    const Side side{.capacity = 10,
                    .max_length = 6,
                    .lengths = {&values[n / 64], 1, 0, DType::int64},
                    .offsets = {offsets, 1, 0, DType::int64}};
    const Span span = span_of(side, 0);
    ASSERT_TRUE(0 <= span.first_row && span.first_row + span.room <= 10);
    ASSERT_TRUE(0 <= span.length && span.length <= std::min(span.room, 6));
  }
}

TEST(Slot, FollowsThePageTableAndClampsIt) {
  const int32_t table[] = {2, -5, 99};
  const Paging paging{.table = {table, 3, 1, DType::int32}, .page_size = 5, .total_pages = 4};
  EXPECT_EQ(slot_of(paging, 0, {}, 4).batch, 2);
  EXPECT_EQ(slot_of(paging, 0, {}, 5).batch, 0);
  EXPECT_EQ(slot_of(paging, 0, {}, 13).batch, 3);
  EXPECT_EQ(slot_of(paging, 0, {}, 13).row, 3);
}

using Ids = std::vector<int64_t>;

// Runs of a few ids in any order, with padding among them. Some ids differ only in their high bits.
Ids random_runs(std::mt19937& random) {
  Ids order = {0, 0, 1, -7, (int64_t{1} << 32) + 1, int64_t{1} << 40};
  std::ranges::shuffle(order, random);
  Ids ids;
  for (const int64_t id : order) ids.insert(ids.end(), random() % 5, id);
  return ids;
}

Side side_of(const Ids& ids) {
  const auto length = static_cast<int32_t>(ids.size());
  return {.capacity = length, .max_length = length, .segment_ids = {ids.data(), 0, 1, DType::int64}};
}

bool visible_in_segments(const Problem& problem, const Ids& query_ids, const Ids& key_ids, int i, int j) {
  const int64_t id = query_ids[i];
  if (id == 0 || id != key_ids[j]) return false;
  const int64_t shift =
      problem.bottom_right ? std::ranges::count(key_ids, id) - std::ranges::count(query_ids, id) : 0;
  return visible(problem.band, shift, std::count(query_ids.begin(), query_ids.begin() + i, id),
                 std::count(key_ids.begin(), key_ids.begin() + j, id));
}

TEST(Segments, TokensSeeExactlyTheirRunsBand) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const Ids query_ids = random_runs(random);
    const Ids key_ids = random_runs(random);
    const Problem problem{.queries = side_of(query_ids),
                          .keys = side_of(key_ids),
                          .band = {reaches[random() % 5], reaches[random() % 5]},
                          .bottom_right = trial % 2 == 0};
    std::vector<SegmentToken> queries(query_ids.size());
    std::vector<SegmentToken> keys(key_ids.size());
    resolve_segments(problem, 0, queries, keys);
    for (int i = 0; i < std::ssize(queries); ++i) {
      for (int j = 0; j < std::ssize(keys); ++j) {
        const bool expected = visible_in_segments(problem, query_ids, key_ids, i, j);
        ASSERT_EQ(sees(queries[i], keys[j], problem.band), expected) << "trial " << trial;
        ASSERT_EQ(queries[i].sees.contains(j), expected) << "trial " << trial;
        ASSERT_EQ(keys[j].sees.contains(i), expected) << "trial " << trial;
      }
    }
  }
}

TEST(Segments, GivenPositionsLetIdsComeInAnyOrder) {
  const Ids ids = {1, 2, 1, 2};
  const Ids positions = {1, 0, 0, 1};
  Problem problem{.queries = side_of(ids), .band = {.right = 0}};
  problem.queries.positions = {positions.data(), 0, 1, DType::int64};
  problem.keys = problem.queries;
  std::vector<SegmentToken> queries(5, {.segment = 3});
  std::vector<SegmentToken> keys(4);
  resolve_segments(problem, 0, queries, keys);
  EXPECT_TRUE(sees(queries[0], keys[2], problem.band));
  EXPECT_TRUE(queries[0].sees.contains(2));
  EXPECT_FALSE(sees(queries[2], keys[0], problem.band));
  EXPECT_FALSE(sees(queries[0], keys[1], problem.band));
  EXPECT_EQ(queries[4].segment, SegmentToken::padding);
}

}  // namespace
}  // namespace regard
