#include "backends/cpu/exact_sums.hpp"

#include <cmath>
#include <cstdlib>
#include <new>

namespace regard::cpu {
namespace {

constexpr int least_exponent = -149;
constexpr int64_t positive_infinity = 1, negative_infinity = 2;  // NaN counts as both

}  // namespace

ExactSums::ExactSums(const View& view, Shape shape)
    : view_(view),
      shape_(shape),
      words_(static_cast<int64_t*>(std::calloc(count_of(shape) + 1, (digits + 1) * sizeof(int64_t))),
             std::free) {
  if (words_ == nullptr) throw std::bad_alloc();
}

std::atomic_ref<int64_t> ExactSums::word(int digit, int64_t element) {
  if (!used_[digit].load(std::memory_order_relaxed)) used_[digit] = true;
  return std::atomic_ref(words_.get()[digit * count_of(shape_) + element]);
}

void ExactSums::add(int32_t batch, int32_t head, int64_t row, float term) {
  if (term == 0) return;
  const int64_t plane = int64_t{shape_.batch > 1 ? batch : 0} * shape_.heads + (shape_.heads > 1 ? head : 0);
  const int64_t element = plane * shape_.rows + (shape_.rows > 1 ? row : 0);
  if (!std::isfinite(term)) {
    word(infinities, element) |= (term < 0 ? 0 : positive_infinity) | (term > 0 ? 0 : negative_infinity);
    return;
  }
  const auto bits = bits_as<uint32_t>(term);
  const int exponent = static_cast<int>(bits >> 23 & 0xFF);
  const int shift = greater(exponent - 1, 0);
  const int64_t size = int64_t{(bits & 0x7FFFFF) | (exponent > 0 ? 1U << 23 : 0)} << shift % digit_bits;
  int64_t addend = term < 0 ? -size : size;
  for (int digit = shift / digit_bits; digit < digits; ++digit) {
    int64_t sum = word(digit, element).fetch_add(addend, std::memory_order_relaxed);
    if (!__builtin_add_overflow(sum, addend, &sum)) break;
    addend = (addend < 0 ? -1 : 1) * (int64_t{1} << (64 - digit_bits));  // what the word has lost
  }
}

float ExactSums::total(int64_t element) const {
  const auto read = [&](int digit) {
    return used_[digit] ? words_.get()[digit * count_of(shape_) + element] : 0;
  };
  if (const int64_t met = read(infinities); met != 0) {
    return ((met & positive_infinity) != 0 ? infinity : 0) - ((met & negative_infinity) != 0 ? infinity : 0);
  }
  // How a sum is spread over the words depends on the order of its terms, so all carries are passed on first.
  uint32_t plain[digits];
  int64_t carry = 0;
  for (int digit = 0; digit < digits; ++digit) {
    const int64_t own = read(digit);
    const int64_t low = static_cast<uint32_t>(own) + carry;
    plain[digit] = static_cast<uint32_t>(low);
    carry = (own >> digit_bits) + (low >> digit_bits);
  }
  auto sum = static_cast<double>(carry);
  for (int digit = digits - 1; digit >= 0; --digit) sum = sum * 0x1p32 + plain[digit];
  return static_cast<float>(std::ldexp(sum, least_exponent));
}

void ExactSums::write() const {
  for (int64_t element = 0; element < count_of(shape_); ++element) {
    const Shape at = coordinates_in(shape_, element);
    view_.store(view_.offset(at.batch, at.heads, at.rows), total(element));
  }
}

}  // namespace regard::cpu
