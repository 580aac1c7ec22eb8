// The gradients of the biases in bias_lines.cuh, in a kernel that owns keys. That of a key's bias is the sum
// of a row of ds, and that of a relative bias the sum of a diagonal.
#pragma once

#include "arch/cuda/arch.cuh"
#include "backends/hopper/bias_lines.cuh"

namespace regard::hopper {

// Adds the sums of ds's diagonals to drelative_bias. `sum_diagonals` leaves them in eight lanes. They are
// first spread over all 32, since each addition to global memory takes several branches.
template <Tiling T, class Value>
REGARD_SM90 void add_diagonals(const Params& params, const Step& step, Consumer consumer, Value value) {
  constexpr int before = 2;  // the groups of 8 diagonals that start left of the tile
  float sums[ceil_div(T.columns / 8 + before + 1, 4) * 4] = {};
  const int me = cuda::Arch::lane();
  const auto first_of = [](int lane) { return lane % 4 * 2 - lane / 4; };
  gpu::sum_diagonals<cuda::Arch, T.columns>(
      value, [&](int diagonal, float sum) { sums[(diagonal - first_of(me)) / 8 + before] = sum; });

  const gpu::TermGradients& to = params.term_gradients;
  const int ahead = first_of(me % 8) + (me / 8 - before) * 8 - consumer.first_row();
  const int64_t first =
      to.places.offset(step.batch, step.head, relative_place<T>(params.problem, step, ahead));
  unrolled<sizeof(sums) / sizeof(float) / 4>([&](int round) {
    float mine = 0;
    unrolled<4>([&](int n) {
      const float sum = __shfl_sync(all_lanes, sums[4 * round + n], me % 8);
      if (me / 8 == n) mine = sum;
    });
    // Diagonals outside the table are normally 0, but a hidden value that is not finite makes them NaN.
    const int64_t element = first - round * warp_size * to.places.row_stride;
    if (static_cast<uint64_t>(element) < static_cast<uint64_t>(to.relative.count))
      to.relative.add<cuda::Arch>(element, mine, static_cast<int32_t>(blockIdx.x));
  });
}

template <class Element, Tiling T>
REGARD_SM90 void add_line_gradients(const Params& params, const Step& step, Consumer consumer,
                                    ExtrasOf<T> extras, const PackedFragment<Element, T.columns>& ds) {
  // The lane's nth value of one of its rows.
  const auto value = [&](int half, int n) {
    return unpack<Element>(high_half_here(ds.pair[n / 2 * 2 + half], n % 2), 1);
  };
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
    add_diagonals<T>(params, step, consumer, value);
  }
}

}  // namespace regard::hopper
