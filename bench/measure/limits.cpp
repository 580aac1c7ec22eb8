// The processor's own limits, with the vectors that the cpu back end uses. limits.py compiles and calls it.
#include "arch/simd/product.hpp"

using namespace regard::simd::REGARD_ISA;

namespace {

// Enough independent sums to hide the latency, and few enough to stay in registers.
constexpr int chains = registers * 3 / 4;
volatile float observed;  // keeps the compiler from dropping the work

}  // namespace

// Returns the number of floating-point operations. `operand` is not a constant, so that none is folded.
extern "C" int64_t multiply_in_registers(int threads, int64_t steps, int operand) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    const Words factor = splat(static_cast<Word>(operand));
    Floats sums[chains];
    unrolled<chains>([&](int n) { sums[n] = splat(static_cast<float>(n)); });
    for (int64_t step = 0; step < steps; ++step)
      unrolled<chains>([&](int n) { sums[n] = multiply_add(factor, factor, sums[n]); });
    unrolled<chains>([&](int n) { total += sum_of(sums[n]); });
  }
  observed = total;
  return threads * steps * chains * lanes * word_operands * 2;
}

// Each thread reads its share from start to end.
extern "C" void read_memory(int threads, const float* data, int64_t count) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Floats sums[4] = {};
#pragma omp for schedule(static)
    for (int64_t first = 0; first <= count - 4 * lanes; first += 4 * lanes)
      unrolled<4>([&](int n) { sums[n] += load<Floats>(data + first + n * lanes); });
    total += sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
  }
  observed = total;
}
