// Writes out `ScatteredSums`. A lane takes one element.
#pragma once

#include "backends/gpu/scatter.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu {

struct ScatteredParams {
  ScatteredSums sums;
  View gradient;
  Shape shape;
};

template <class Arch>
struct WriteScattered : SmallKernel {
  using Params = ScatteredParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const ScatteredSums& sums = params.sums;
    const int64_t element = block * waves * Arch::wave_size + Arch::thread();
    if (element >= sums.count) return;
    const auto over_copies = [&]<class T>(const T* first) {
      T sum = 0;
      for (int32_t copy = 0; copy < sums.copies; ++copy)
        sum += Arch::load(first + copy * sums.count + element);
      return sum;
    };
    double exact = 0;
    static_assert(ScatteredSums::limb_bits == 32 && ScatteredSums::least_exponent == -128);
    for (int limb = ScatteredSums::limb_count - 1; sums.limbs != nullptr && limb >= 0; --limb) {
      const auto digits = static_cast<int64_t>(over_copies(sums.limbs + limb * (sums.copies * sums.count)));
      exact = exact * 0x1p32 + static_cast<double>(digits);
    }
    const Shape at = coordinates_in(params.shape, element);
    Arch::store(params.gradient.at<float>(params.gradient.offset(at.batch, at.heads, at.rows)),
                over_copies(sums.floats) + static_cast<float>(exact * 0x1p-128));
  }
};

}  // namespace regard::gpu
