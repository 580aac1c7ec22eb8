// Forward's epilogue for one warp's rows: it stores out and the row statistics, or a split-KV part of them.
#pragma once

#include "backends/gpu/elements.hpp"
#include "backends/hopper/math.cuh"
#include "backends/hopper/row_results.cuh"
#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <Tiling T>
class ItemResults {
 public:
  REGARD_SM90 ItemResults(const Params& params, const Step& step, Consumer consumer)
      : params_(params), step_(step), consumer_(consumer) {}

  // Whether the item is one part of a split, whose results go to a buffer for the merge kernel.
  REGARD_SM90 bool partial() const { return step_.buffer >= 0; }

  // Adds the sinks to the keys' statistics, and gives each row's lse and normalising factor.
  REGARD_SM90 void finish(const RowStats (&keys)[2], FinishedRow<float> (&rows)[2]) const {
    if (params_.problem.sinks.given() || any_lane(keys[0].sum == 0 || keys[1].sum == 0)) [[unlikely]] {
      const float sinks[2] = {sink_of(0), sink_of(1)};
      unrolled<2>([&](int half) { rows[half] = finish_row<FastMath>(keys[half], sinks[half]); });
      return;
    }
    // The common case: with no sink and no empty row, `finish_row` compiles to code with no branch.
    unrolled<2>([&](int half) {
      __builtin_assume(keys[half].sum != 0);
      rows[half] = finish_row<FastMath>(keys[half], -infinity);
    });
  }

  template <class Element, int Dim>
  REGARD_SM90 void store_out(const Fragment<Dim>& values, const float (&scale)[2]) const {
    const View& out = params_.outputs.out;
    store_rows<T>(params_, values, scale, params_.problem.dim_v, step_, consumer_, [&](OwnRow row) {
      return out.at<Element>(out.offset(step_.batch, step_.head + row.head, step_.own.row + row.token));
    });
  }

  // Four lanes share each pair of rows. The first two of them store one row each.
  REGARD_SM90 void store_stats(const FinishedRow<float> (&rows)[2]) const {
    const int half = lane() % 2;
    const OwnRow row = own_row<T>(params_, consumer_, half);
    if (lane() % 4 < 2 && row.token < step_.own.count)
      store_row_results(params_.outputs, half == 0 ? rows[0] : rows[1], step_.batch, step_.head + row.head,
                        step_.own.row + row.token);
  }

  template <int Dim>
  REGARD_SM90 void store_part(const Fragment<Dim>& values, const float (&scale)[2],
                              const RowStats (&stats)[2]) const {
    const gpu::Parts& parts = params_.parts;
    const auto index_of = [&](OwnRow row) {
      return parts.index(step_.buffer + row.token, 0, step_.head + row.head);
    };
    const int dim = params_.problem.dim_v;
    store_rows<T>(params_, values, scale, dim, step_, consumer_,
                  [&](OwnRow row) { return parts.outs + index_of(row) * dim; });
    unrolled<2>([&](int half) {
      const OwnRow row = own_row<T>(params_, consumer_, half);
      if (lane() % 4 == 0 && row.token < step_.own.count) parts.stats[index_of(row)] = stats[half];
    });
  }

 private:
  REGARD_SM90 float sink_of(int half) const {
    const Problem& problem = params_.problem;
    if (!problem.sinks.given()) return -infinity;
    const OwnRow row = own_row<T>(params_, consumer_, half);
    const bool padding =
        problem.segmented() &&
        own_token<T>(params_, step_.batch, step_.own.begin + row.token).segment == SegmentToken::padding;
    return padding
               ? -infinity
               : gpu::load_float<cuda::Arch>(problem.sinks, problem.sinks.offset(0, step_.head + row.head));
  }

  const Params& params_;
  const Step& step_;
  Consumer consumer_;
};

}  // namespace regard::hopper
