#include "semantics/dropout.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>

namespace regard {
namespace {

using Words = std::array<uint32_t, 4>;

Words random_words(PhiloxWords counter, PhiloxKey key) {
  return std::to_array(philox4x32(counter, key).word);
}

Dropout dropout_of(double p, uint64_t seed = 2024, uint64_t offset = 7) {
  Dropout dropout{.seed = seed, .offset = offset};
  dropout.set_probability(p);
  return dropout;
}

// The known answers that Random123 publishes for philox4x32 with 7 rounds.
TEST(Philox, GivesTheKnownAnswers) {
  EXPECT_EQ(random_words({{0, 0, 0, 0}}, {0, 0}), (Words{0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48}));
  EXPECT_EQ(random_words({{~0U, ~0U, ~0U, ~0U}}, {~0U, ~0U}),
            (Words{0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662}));
  EXPECT_EQ(random_words({{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}}, {0xA4093822, 0x299F31D0}),
            (Words{0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A}));
}

// The function as docs/semantics.md states it, one element at a time.
bool documented_keep(double p, uint32_t seed, uint32_t offset, Words bhij) {
  const auto [b, h, i, j] = bhij;
  const Words key = random_words({{offset, 0, 0, 0}}, {seed, 0});
  const Words w = random_words({{j / 16 * 4 + j % 8 / 2, i / 16 * 4 + i % 8 / 2, h, b}}, {key[0], key[1]});
  const uint32_t e = 4 * (i % 2 + i / 8 % 2 * 2) + j % 2 + j / 8 % 2 * 2;
  uint32_t high = 0;
  for (int n = 0; n < 4; ++n) high |= (w[n] >> e & 1) << n | (w[n] >> (16 + e) & 1) << (n + 4);
  const uint32_t low = w[0] * 0x9E3779B1U >> 16;
  return (high << 16 | low) >= std::round(p * 0x1p24);
}

TEST(Dropout, IsTheDocumentedFunction) {
  for (const double p : {0.0, 0.001, 0.1, 0.5, 0.9, 0.999, 1.0}) {
    const Dropout dropout = dropout_of(p);
    const PhiloxKey key = dropout.key();
    for (uint32_t n = 0; n < 48 * 48; ++n) {
      ASSERT_EQ(dropout.keep(key, 3, 5, n / 48, n % 48), documented_keep(p, 2024, 7, {3, 5, n / 48, n % 48}))
          << p;
    }
  }
}

TEST(Dropout, DropsWithProbabilityP) {
  constexpr int cells = 1 << 16;
  for (const double p : {0.0005, 0.1, 0.3333, 0.5, 0.9995}) {
    const Dropout dropout = dropout_of(p);
    const PhiloxKey key = dropout.key();
    double dropped = 0;
    for (int n = 0; n < cells; ++n)
      dropped += 16 - std::popcount(dropout.keep_cell(key, 0, 0, n / 256, n % 256));
    EXPECT_NEAR(dropped / (16 * cells), p, 4 * std::sqrt(p * (1 - p) / (16 * cells)));
  }
}

TEST(Dropout, ElementsOfACellArePairwiseIndependent) {
  constexpr int cells = 1 << 14;
  constexpr double p = 0.3;
  const Dropout dropout = dropout_of(p);
  const PhiloxKey key = dropout.key();
  int both_dropped[16][16] = {};
  for (int n = 0; n < cells; ++n) {
    const uint32_t dropped = ~dropout.keep_cell(key, 1, 2, n / 128, n % 128);
    for (int a = 0; a < 16; ++a) {
      for (int b = 0; b < a; ++b) both_dropped[a][b] += dropped >> a & dropped >> b & 1;
    }
  }
  for (int a = 0; a < 16; ++a) {
    for (int b = 0; b < a; ++b) {
      EXPECT_NEAR(both_dropped[a][b], cells * p * p, 4.5 * std::sqrt(cells * p * p * (1 - p * p)))
          << a << ", " << b;
    }
  }
}

// The share of elements that two masks with p = 1/2 agree on.
double agreement(const Dropout& other, int32_t batch, int32_t head) {
  const Dropout first = dropout_of(0.5);
  int differing = 0;
  for (int n = 0; n < 1024; ++n) {
    differing += std::popcount(first.keep_cell(first.key(), 0, 0, n / 32, n % 32) ^
                               other.keep_cell(other.key(), batch, head, n / 32, n % 32));
  }
  return 1 - differing / (16.0 * 1024);
}

TEST(Dropout, EveryInputGivesAnUnrelatedMask) {
  EXPECT_EQ(agreement(dropout_of(0.5), 0, 0), 1);
  EXPECT_NEAR(agreement(dropout_of(0.5), 1, 0), 0.5, 0.016);
  EXPECT_NEAR(agreement(dropout_of(0.5), 0, 4096), 0.5, 0.016);
  for (const uint64_t step : {uint64_t{1}, uint64_t{1} << 32}) {
    EXPECT_NEAR(agreement(dropout_of(0.5, 2024 + step, 7), 0, 0), 0.5, 0.016);
    EXPECT_NEAR(agreement(dropout_of(0.5, 2024, 7 + step), 0, 0), 0.5, 0.016);
  }
}

TEST(Dropout, StateInMemoryReplacesSeedAndOffset) {
  const int64_t state[] = {2024, 7};
  Dropout dropout = dropout_of(0.5, 0, 0);
  dropout.state = {state, 1, 0, DType::int64};
  EXPECT_EQ(agreement(dropout, 0, 0), 1);
}

TEST(Dropout, AShardDropsWhatTheWholeWould) {
  const Dropout whole = dropout_of(0.4);
  Dropout shard = whole;
  shard.origin_batch = 2;
  shard.origin_head = 3;
  shard.origin_query = 37;
  shard.origin_key = 101;
  for (int n = 0; n < 400; ++n) {
    ASSERT_EQ(shard.keep(shard.key(), 1, 1, n / 20, n % 20),
              whole.keep(whole.key(), 3, 4, 37 + n / 20, 101 + n % 20));
  }
}

}  // namespace
}  // namespace regard
