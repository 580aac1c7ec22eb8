// The three ways in which backward's consumers get each query's offset and delta (weights.cuh).
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/shared.cuh"
#include "backends/hopper/weights.cuh"

namespace regard::hopper {

// One term for each of a lane's eight values in a slice.
struct SliceTerm {
  float value[8];
  REGARD_SM90 float operator[](int i) const { return value[i % 8]; }
};

// Where queries are owned, a lane keeps the terms of its two rows in registers for the whole item.
template <class Element, Tiling T>
class RowTermReader {
 public:
  // Reads the statistics and computes delta. It waits for the own tiles while its global loads are in flight.
  REGARD_SM90 void begin_item(const Params& params, Shared<T>& shared, const Step& step, Consumer consumer,
                              uint32_t own) {
    const QueryTermSource source(params, step, step.own);
    QueryTerms query[2] = {{source.stats(consumer.row(0))}, {source.stats(consumer.row(1))}};
    make_deltas(params, shared, step, consumer, own, query);
    huge_ = any_lane(is_huge(query[0].stats.max) || is_huge(query[1].stats.max));
    unrolled<2>([&](int half) {
      offset_[half] = query[half].offset(huge_);
      delta_[half] = query[half].live_delta();
    });
  }

  REGARD_SM90 void begin_step(Shared<T>&, uint32_t) {}
  REGARD_SM90 bool huge() const { return huge_; }
  REGARD_SM90 SliceTerm offsets(int) const { return spread(offset_); }
  REGARD_SM90 SliceTerm deltas(int) const { return spread(delta_); }

 private:
  REGARD_SM90 static SliceTerm spread(const float (&row)[2]) {
    return {{row[0], row[0], row[1], row[1], row[0], row[0], row[1], row[1]}};
  }

  // Computes delta from out and the own tile of dout, and stores it for the kernels that own keys.
  REGARD_SM90 static void make_deltas(const Params& params, Shared<T>& shared, const Step& step,
                                      Consumer consumer, uint32_t own, QueryTerms (&query)[2]) {
    constexpr int pieces = ceil_div(T.dim_v, 32);
    const auto at = [&](const View& view, int half) {
      return view.offset(step.batch, step.head, step.own.row + consumer.row(half));
    };
    const View& dlse = params.gradients.dlse;
    uint4 out[2][pieces] = {};
    unrolled<2>([&](int half) {
      if (consumer.row(half) >= step.own.count) return;
      const auto* row = params.outputs.out.at<Element>(at(params.outputs.out, half)) + 4 * lane_column();
      unrolled<pieces>([&](int k) {
        if (32 * k + 4 * lane_column() < params.problem.dim_v)
          out[half][k] = __ldcs(reinterpret_cast<const uint4*>(row + 32 * k));
      });
      if (dlse.given()) query[half].delta = -*dlse.at<float>(at(dlse, half));
    });
    shared.own_ring.wait(own);
    unrolled<2>([&](int half) {
      float sum = 0;
      unrolled<pieces>([&](int k) {
        sum += dot<Element>(out[half][k], shared.own_vo[own].template at<uint4>(
                                              consumer.row(half) % group_rows, 32 * k + 4 * lane_column()));
      });
      query[half].delta += row_sum(sum);
      if (consumer.row(half) < step.own.count && lane_column() == 0)
        *params.delta.at<float>(at(params.delta, half)) = query[half].delta;
    });
  }

  bool huge_ = false;
  float offset_[2] = {}, delta_[2] = {};
};

// Where keys are owned, queries are the columns, and each step reads their terms from shared memory.
template <Tiling T>
class ColumnTermReader {
 public:
  REGARD_SM90 void begin_item(const Params&, Shared<T>& shared, const Step&, Consumer, uint32_t own) {
    shared.own_ring.wait(own);
  }

  REGARD_SM90 void begin_step(Shared<T>& shared, uint32_t n) {
    terms_ = &shared.terms[n];
    quarter_ = lane() % 4;
    flag_ = &shared.huge[n];
    if constexpr (T.has_spare_registers()) huge_ = uniform(*flag_) != 0;
  }

  REGARD_SM90 bool huge() const { return T.has_spare_registers() ? huge_ : uniform(*flag_) != 0; }
  REGARD_SM90 SliceTerm offsets(int slice) const { return read(terms_->offset, slice); }
  REGARD_SM90 SliceTerm deltas(int slice) const { return read(terms_->delta, slice); }

 private:
  REGARD_SM90 SliceTerm read(const float* by_place, int slice) const {
    const float4 four = reinterpret_cast<const float4*>(by_place)[4 * slice + quarter_];
    return {{four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w}};
  }

  const ColumnTerms<T.columns>* terms_ = nullptr;
  const uint32_t* flag_ = nullptr;
  int quarter_ = 0;
  bool huge_ = false;
};

// In a `folded` kernel the tensor cores subtract the terms. Each product gets one more slice, in which a
// constant matrix of ones and zeros multiplies `FoldedTerms`. That saves each lane's reads of shared memory,
// whose bandwidth limits backward.
template <Tiling T>
class FoldedTermReader {
 public:
  REGARD_SM90 FoldedTermReader() {
    constexpr uint32_t ones = 0x3F803F80U;
    const uint32_t offset_parts = lane_column() < 4 ? ones : 0;
    pick_offsets_ = {{offset_parts, offset_parts, 0, 0}};
    pick_deltas_ = {{ones ^ offset_parts, ones ^ offset_parts, 0, 0}};
    pin_all(pick_offsets_, pick_deltas_);
  }

  REGARD_SM90 void begin_item(const Params&, Shared<T>& shared, const Step&, Consumer, uint32_t own) {
    shared.own_ring.wait(own);
  }

  REGARD_SM90 void begin_step(Shared<T>& shared, uint32_t n) {
    terms_ = {shared_address(shared.terms[n].row)};
    huge_ = uniform(shared.huge[n]) != 0;
  }

  // If this is true, the step's folded terms are all 0, and the slow path applies the real ones.
  REGARD_SM90 bool huge() const { return huge_; }
  REGARD_SM90 void add_offsets(Fragment<T.columns>& scores) { start_slice(scores, pick_offsets_, terms_, 0); }
  REGARD_SM90 void add_deltas(Fragment<T.columns>& dp) { start_slice(dp, pick_deltas_, terms_, 0); }

 private:
  PackedFragment<BFloat16, 16> pick_offsets_{}, pick_deltas_{};
  NarrowOperand terms_{};
  bool huge_ = false;
};

template <class Element, Tiling T>
using TermReader =
    std::conditional_t<T.owns_queries(), RowTermReader<Element, T>,
                       std::conditional_t<T.has(folded), FoldedTermReader<T>, ColumnTermReader<T>>>;

}  // namespace regard::hopper
