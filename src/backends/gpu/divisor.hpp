#pragma once

#include "base/portable.hpp"

namespace regard::gpu {

// A positive number, prepared on the host so that a GPU divides by it with one multiplication.
// What is divided must not be negative.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int32_t value) : value_(value) {
    while ((int64_t{1} << (shift_ - 31)) < value) ++shift_;
    factor_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, value));
  }

  REGARD_INLINE constexpr int32_t value() const { return value_; }

  REGARD_INLINE friend constexpr int32_t operator/(int32_t number, const Divisor& by) {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(number)} * by.factor_ >> by.shift_);
  }
  REGARD_INLINE friend constexpr int32_t operator%(int32_t number, const Divisor& by) {
    return number - number / by * by.value_;
  }
  // ceil(count / value), or 0 for a count that is not positive.
  REGARD_INLINE constexpr int32_t units_in(int32_t count) const {
    return count > 0 ? (count - 1) / *this + 1 : 0;
  }

 private:
  int32_t value_ = 1;
  uint32_t factor_ = 1U << 31;
  int shift_ = 31;
};

}  // namespace regard::gpu
