// ds is also the gradient of the bias, to be summed over its broadcast axes.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

// Walks along a warp's blocks of the sums, for one tile.
template <class Sum>
class BiasSums {
 public:
  BiasSums() = default;
  REGARD_SM90 BiasSums(const BiasGradient& target, const Step& step, Seat seat)
      : columns_(seat.first_row() < step.own.count ? step.other.count : 0),
        stride_(static_cast<int32_t>(target.other_stride) * warp_size * 4) {
    const int64_t first = step.batch * target.batch_stride + step.head * target.head_stride +
                          (step.own.begin + seat.first_row()) / warp_rows * target.own_stride +
                          step.other.begin / 8 * target.other_stride;
    next_ = static_cast<Sum*>(target.sums) + (first * warp_size + lane()) * 4;
  }

  // Calls body(the lane's four sums), if the block has real columns.
  template <class Body>
  REGARD_SM90 void next_block(int block, Body body) {
    if (8 * block < columns_) body(next_);
    next_ += stride_;
  }

  template <int Columns>
  REGARD_SM90 void add(const Fragment<Columns>& ds, int slice) {
    unrolled<2>([&](int k) {
      const int i = 8 * slice + 4 * k;
      next_block(2 * slice + k, [&](float* four) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(four), "f"(ds[i]), "f"(ds[i + 1]),
                     "f"(ds[i + 2]), "f"(ds[i + 3]));
      });
    });
  }

 private:
  Sum* next_ = nullptr;
  int32_t columns_ = 0;
  int32_t stride_ = 0;
};

// In a kernel that owns queries, which has every mode.
template <class Element, int Columns>
class BiasGradientWriter {
 public:
  REGARD_SM90 BiasGradientWriter(const Params& params, const Step& step, Seat seat)
      : target_(params.bias_gradient), dbias_(params.gradients.dbias), step_(step), seat_(seat) {}

  REGARD_SM90 void write(Fragment<Columns>& ds) const {
    using Mode = BiasGradient::Mode;
    if (target_.mode == Mode::none || seat_.first_row() >= step_.own.count) return;
    if (target_.mode == Mode::add) {
      BiasSums<float> sums(target_, step_, seat_);
      unrolled<Columns / 16>([&](int slice) { sums.add(ds, slice); });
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
        dbias_.offset(step_.batch, step_.head, step_.own.begin + seat_.row(half), step_.other.begin));
  }

  REGARD_SM90 void store(Fragment<Columns>& ds) const {
    unrolled<2>([&](int half) {
      const int columns = seat_.row(half) < step_.own.count ? step_.other.count : 0;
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

  REGARD_SM90 void measure(Fragment<Columns>& ds) const {
    float largest = 0;
    ds.each([&](float x, int) { largest = fmaxf(largest, fabsf(x)); });
    const uint32_t bits = __reduce_max_sync(all_lanes, __float_as_uint(largest));
    if (lane() == 0 && bits > __ldcg(target_.largest)) atomicMax(target_.largest, bits);
  }

  // Adding and subtracting `bound` leaves a multiple of a power of two, of which any sum has under 2^53.
  REGARD_SM90 void add_exact(const Fragment<Columns>& ds) const {
    const double bound = 8 * target_.terms * __uint_as_float(*target_.largest);
    BiasSums<double> sums(target_, step_, seat_);
    unrolled<Columns / 8>([&](int block) {
      sums.next_block(block, [&](double* four) {
        unrolled<4>([&](int k) {
          asm volatile("red.global.add.f64 [%0], %1;" ::"l"(four + k),
                       "d"(__dadd_rn(bound, ds[4 * block + k]) - bound));
        });
      });
    });
  }

  const BiasGradient& target_;
  const View& dbias_;
  const Step& step_;
  Seat seat_;
};

}  // namespace regard::hopper
