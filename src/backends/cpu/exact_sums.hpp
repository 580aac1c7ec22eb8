// A gradient whose terms come from all threads in any order. They are added with no rounding, so the order
// changes no bit.
#pragma once

#include <atomic>
#include <memory>

#include "semantics/problem.hpp"

namespace regard::cpu {

class ExactSums {
 public:
  // For a view over (batch, head, row). It is summed along the axes of size 1.
  ExactSums(const View& view, Shape shape);

  void add(int32_t batch, int32_t head, int64_t row, float term);
  // Rounds the sums into the view, once no thread adds any more.
  void write() const;

 private:
  // A sum is an integer in units of the least float, with a word for each 32 bits. The words' other bits take
  // the carries. After the last digit comes a word that tells which infinities there were.
  static constexpr int digit_bits = 32;
  static constexpr int digits = 9;
  static constexpr int infinities = digits;

  std::atomic_ref<int64_t> word(int digit, int64_t element);
  float total(int64_t element) const;

  View view_;
  Shape shape_;
  // [digit][element]. Few digits are ever used, and the others' pages are never touched.
  std::unique_ptr<int64_t, void (*)(void*)> words_;
  std::atomic<bool> used_[digits + 1] = {};
};

}  // namespace regard::cpu
