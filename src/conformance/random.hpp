// Seeded numbers that are the same with every compiler, which the standard distributions are not.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string_view>
#include <utility>

namespace regard::conformance {

// One step of SplitMix64, from a state that absorbs `value`.
constexpr uint64_t mix(uint64_t state, uint64_t value) {
  uint64_t x = state + (value + 1) * 0x9E3779B97F4A7C15U;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
  x = (x ^ x >> 27) * 0x94D049BB133111EBU;
  return x ^ x >> 31;
}

constexpr uint64_t mix(uint64_t state, std::string_view text) {
  for (const char letter : text) state = mix(state, static_cast<uint64_t>(letter));
  return state;
}

// The sum of four uniform numbers, with mean 0 and variance 1.
constexpr float noise_from(uint64_t bits) {
  const auto sum = (bits & 0xFFFFU) + (bits >> 16 & 0xFFFFU) + (bits >> 32 & 0xFFFFU) + (bits >> 48);
  return static_cast<float>(static_cast<int32_t>(sum) - 2 * 0xFFFF) * (1.7320508F / 0x10000);
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  // Both ends are included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(mix(seed_, draws_++) % static_cast<uint64_t>(high - low + 1));
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int64_t>(choices.size()) - 1)];
  }

  template <class Items>
  void shuffle(Items& items) {
    for (auto last = std::ssize(items) - 1; last > 0; --last) std::swap(items[last], items[between(0, last)]);
  }

 private:
  uint64_t seed_;
  uint64_t draws_ = 0;
};

}  // namespace regard::conformance
