// The gradients of bias_lines.cuh's biases, in a kernel that owns keys: sums of ds along rows and diagonals.
#pragma once

#include "arch/cuda/arch.cuh"
#include "backends/hopper/bias_lines.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
REGARD_SM90 void add_line_gradients(const Params& params, const Step& step, Consumer consumer,
                                    ExtrasOf<T> extras, const PackedFragment<Element, T.columns>& ds) {
  // The lane's nth value of one of its rows.
  const auto value = [&](int half, int n) { return unpack<Element>(ds.pair[n / 2 * 2 + half], n % 2); };
  if (extras.has(Extras::key_bias_gradient)) {
    unrolled<2>([&](int half) {
      float sum = 0;
      unrolled<T.columns / 4>([&](int n) { sum += value(half, n); });
      sum = row_sum(sum);
      if (lane_column() == 0 && consumer.row(half) < step.own.count) {
        cuda::Arch::atomic_add(
            params.bias_gradient.sum_of_key(step.batch, step.head, step.own.begin + consumer.row(half)), sum);
      }
    });
  }
  if (extras.has(Extras::relative_bias_gradient)) {
    gpu::add_relative_gradients<cuda::Arch, Role::key, T.columns>(
        params.term_gradients, step.batch, step.head,
        relative_place<T>(params.problem, step, -consumer.first_row()), static_cast<int32_t>(blockIdx.x),
        value);
  }
}

}  // namespace regard::hopper
