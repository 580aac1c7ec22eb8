// The dq kernel's second result. ds is the gradient of the bias, once it is summed over the broadcast axes.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <class Element, int Columns>
class BiasGradientWriter {
 public:
  REGARD_SM90 BiasGradientWriter(const Params& params, const Step& step, Consumer consumer)
      : target_(params.bias_gradient), dbias_(params.gradients.dbias), step_(step), consumer_(consumer) {}

  REGARD_SM90 void write(Fragment<Columns>& ds) const {
    using Mode = BiasGradient::Mode;
    if (target_.mode == Mode::none || consumer_.first_row() >= step_.own.count) return;
    if (target_.mode == Mode::add) {
      add(ds);
    } else if (target_.mode == Mode::measure) {
      measure(ds);
    } else if (target_.mode == Mode::add_exact) {
      add_exact(ds);
    } else {
      store(ds);
    }
  }

 private:
  template <class Stored>
  REGARD_SM90 Stored* row_start(int half) const {
    return dbias_.at<Stored>(
        dbias_.offset(step_.batch, step_.head, step_.own.begin + consumer_.row(half), step_.other.begin));
  }

  REGARD_SM90 void store(Fragment<Columns>& ds) const {
    unrolled<2>([&](int half) {
      const int columns = consumer_.row(half) < step_.own.count ? step_.other.count : 0;
      if (target_.aligned) {
        store_row(ds, half, 1, row_start<Element>(half), columns);
      } else if (dbias_.dtype == DType::float32) {
        store_singly(ds, half, row_start<float>(half), columns, [](float x) { return x; });
      } else {
        store_singly(ds, half, row_start<uint16_t>(half), columns,
                     [](float x) { return pack_pair<Element>(x, 0); });
      }
    });
  }

  template <class Stored, class Convert>
  REGARD_SM90 void store_singly(Fragment<Columns>& ds, int half, Stored* next, int columns,
                                Convert convert) const {
    next += lane_column() * dbias_.column_stride;
    ds.each([&](float x, int i) {
      if (half_of(i) != half) return;
      if (column_of(i) < columns - lane_column()) *next = static_cast<Stored>(convert(x));
      next += (i % 2 == 0 ? 1 : 7) * dbias_.column_stride;
    });
  }

  // Calls body(the lane's four sums, their first index in ds) for each block that has real columns.
  template <class Sum, class Body>
  REGARD_SM90 void each_block(Body body) const {
    const int64_t first = step_.batch * target_.batch_stride + step_.head * target_.head_stride +
                          (step_.own.begin + consumer_.first_row()) / warp_rows * target_.row_stride +
                          step_.other.begin / 8 * target_.column_stride;
    Sum* sums = static_cast<Sum*>(target_.sums) + (first * warp_size + lane()) * 4;
    const int columns = step_.other.count;
    unrolled<Columns / 8>([&](int block) {
      if (8 * block < columns) body(sums, 4 * block);
      sums += target_.column_stride * warp_size * 4;
    });
  }

  REGARD_SM90 void add(const Fragment<Columns>& ds) const {
    each_block<float>([&](float* sums, int i) { add_atomically(sums, ds.four(i / 4)); });
  }

  REGARD_SM90 void measure(Fragment<Columns>& ds) const {
    float largest = 0;
    ds.each([&](float x, int) { largest = fmaxf(largest, fabsf(x)); });
    const uint32_t bits = __reduce_max_sync(all_lanes, __float_as_uint(largest));
    if (lane() == 0 && bits > __ldcg(target_.largest)) atomicMax(target_.largest, bits);
  }

  // Adding and subtracting `bound` rounds each term to a multiple of one power of two. No sum reaches 2^53 of
  // those, so every addition is exact, and the order of the atomics cannot change the result.
  REGARD_SM90 void add_exact(const Fragment<Columns>& ds) const {
    const double bound = 8 * target_.terms * __uint_as_float(*target_.largest);
    each_block<double>([&](double* sums, int i) {
      unrolled<4>([&](int k) { add_atomically(sums + k, __dadd_rn(bound, ds[i + k]) - bound); });
    });
  }

  const BiasGradient& target_;
  const View& dbias_;
  const Step& step_;
  Consumer consumer_;
};

}  // namespace regard::hopper
