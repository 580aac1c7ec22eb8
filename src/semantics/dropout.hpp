// Which elements dropout keeps: a pure function of (seed, offset, b, h, i, j), the same on every device.
//
// One Philox4x32-7 call decides a *cell* of 4 queries by 4 keys. Within each 16 tokens, a cell takes
// {2a, 2a + 1, 2a + 8, 2a + 9}: that is what two lanes of a tensor-core accumulator hold, whether queries
// or keys run along its rows. Element e of a cell gets an 8-bit number, whose bits 0 to 3 are bit e of the
// four words and whose bits 4 to 7 are their bit 16 + e. A 16-bit fraction shared by the cell extends it,
// and the element drops if the whole is below p. In this form all 16 comparisons take nine instructions.
#pragma once

#include "base/view.hpp"

namespace regard {

struct PhiloxWords {
  uint32_t word[4];
};

struct PhiloxKey {
  uint32_t low = 0;
  uint32_t high = 0;
};

namespace philox {
inline constexpr int rounds = 7;
inline constexpr uint32_t multiplier_0 = 0xD2511F53U;
inline constexpr uint32_t multiplier_1 = 0xCD9E8D57U;
inline constexpr uint32_t key_step_0 = 0x9E3779B9U;
inline constexpr uint32_t key_step_1 = 0xBB67AE85U;
}  // namespace philox

REGARD_INLINE constexpr PhiloxWords philox4x32(PhiloxWords x, PhiloxKey key) {
  for (int round = 0; round < philox::rounds; ++round) {
    const uint64_t first = uint64_t{philox::multiplier_0} * x.word[0];
    const uint64_t second = uint64_t{philox::multiplier_1} * x.word[2];
    x = {{static_cast<uint32_t>(second >> 32) ^ x.word[1] ^ key.low, static_cast<uint32_t>(second),
          static_cast<uint32_t>(first >> 32) ^ x.word[3] ^ key.high, static_cast<uint32_t>(first)}};
    key = {key.low + philox::key_step_0, key.high + philox::key_step_1};
  }
  return x;
}

// Along either axis: a token's cell, and its place (0 to 3) in that cell.
REGARD_INLINE constexpr uint32_t cell_of(uint32_t index) { return index / 16 * 4 + index % 8 / 2; }
REGARD_INLINE constexpr uint32_t place_in_cell(uint32_t index) { return index % 2 + index / 8 % 2 * 2; }

struct Dropout {
  static constexpr uint32_t fraction_multiplier = 0x9E3779B1U;

  bool active = false;
  float keep_scale = 1;  // 1 / (1 - p), or 0 for p = 1
  // The threshold is p in units of 2^-24. Its top 8 bits are laid out as the random words' are, so that 16
  // elements are compared at once: bit n fills the low half of planes[n], and bit n + 4 fills the high half.
  uint32_t planes[4] = {};
  uint32_t fraction = 0;  // the threshold's low 16 bits; 2^16 for p = 1
  uint64_t seed = 0;
  uint64_t offset = 0;
  IndexView state;  // where given, holds the seed and the offset
  uint32_t origin_batch = 0, origin_head = 0, origin_query = 0, origin_key = 0;

  constexpr void set_probability(double p) {
    active = p > 0;
    keep_scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0;
    const auto threshold = (static_cast<uint32_t>(p * 0x1p25) + 1) / 2;
    const uint32_t top = lesser(threshold >> 16, 255U);
    fraction = threshold - (top << 16);
    for (int n = 0; n < 4; ++n) planes[n] = (top >> n & 1U) * 0xFFFFU + (top >> (n + 4) & 1U) * 0xFFFF0000U;
  }

  // The Philox key for the seed and the offset. It may read `state`, so call it on the tensors' device.
  REGARD_INLINE PhiloxKey key() const {
    const uint64_t s = state.given() ? static_cast<uint64_t>(state(0)) : seed;
    const uint64_t o = state.given() ? static_cast<uint64_t>(state(1)) : offset;
    const PhiloxWords mixed = philox4x32({{static_cast<uint32_t>(o), static_cast<uint32_t>(o >> 32), 0, 0}},
                                         {static_cast<uint32_t>(s), static_cast<uint32_t>(s >> 32)});
    return {mixed.word[0], mixed.word[1]};
  }

  // Returns a cell's 16 bits: bit 4 * (the query's place) + (the key's place) is set where that element is
  // kept. The caller adds the origin to the query and the key before it takes their cells.
  REGARD_INLINE constexpr uint32_t keep_cell(PhiloxKey key, int32_t batch, int32_t head, uint32_t query_cell,
                                             uint32_t key_cell) const {
    const PhiloxWords random =
        philox4x32({{key_cell, query_cell, origin_head + head, origin_batch + batch}}, key);
    // Computes random >= threshold bit by bit, from the least significant to the most, for all 16 elements.
    uint32_t keep = random.word[0] * fraction_multiplier >> 16 >= fraction ? 0xFFFFU : 0U;
    for (int n = 0; n < 8; ++n) {
      if (n == 4) keep <<= 16;
      const uint32_t word = random.word[n % 4];
      keep = (word & ~planes[n % 4]) | (keep & (word | ~planes[n % 4]));
    }
    return keep >> 16;
  }

  REGARD_INLINE constexpr bool keep(PhiloxKey key, int32_t batch, int32_t head, int32_t i, int32_t j) const {
    const uint32_t row = origin_query + i;
    const uint32_t column = origin_key + j;
    const uint32_t bits = keep_cell(key, batch, head, cell_of(row), cell_of(column));
    return (bits >> (4 * place_in_cell(row) + place_in_cell(column)) & 1U) != 0;
  }
};

}  // namespace regard
