// Sets of features: those that a call has, and those that a back end or a family of kernels takes.
#pragma once

#include <initializer_list>
#include <string>

#include "semantics/description.hpp"

namespace regard {

class Features {
 public:
  // Every set has `Feature::basic`.
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (const Feature feature : features) add(feature);
  }

  constexpr void add(Feature feature) { bits_ |= bit_of(feature); }
  constexpr bool has(Feature feature) const { return (bits_ & bit_of(feature)) != 0; }
  constexpr bool includes(Features others) const { return (others.bits_ & ~bits_) == 0; }

  constexpr Features operator|(Features others) const {
    others.bits_ |= bits_;
    return others;
  }

  // The first feature of `others` that this set lacks. There must be one.
  constexpr Feature first_missing(Features others) const {
    return static_cast<Feature>(__builtin_ctzll(others.bits_ & ~bits_));
  }

 private:
  static constexpr uint64_t bit_of(Feature feature) { return uint64_t{1} << static_cast<int>(feature); }

  uint64_t bits_ = bit_of(Feature::basic);
};

Features features_of(const Description& given, const Problem& problem);

// For a message: the operation, a type, or the first argument by which the call has the feature.
std::string describe(Feature feature, const Description& given);

}  // namespace regard
