// One wave's fragment of rows, as the keys go by: the queries, the online softmax and the output.
#pragma once

#include "backends/decode/loader.hpp"
#include "backends/decode/scores.hpp"
#include "backends/gpu/partial.hpp"

namespace regard::decode {

template <class Arch, class T, int Dim>
class RunningRows {
 public:
  using Layout = typename Arch::Layout;
  using Sums = typename Arch::Sums;
  using Matrix = typename Stage<Dim>::Matrix;
  using Step = Scores<Arch, Tiling{Dim}.step_keys()>;

  REGARD_DEVICE RunningRows(arch::SharedMatrix<tile_rows, Dim> queries, int first_row) {
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) q_[n] = Arch::load_left(queries.fragment(first_row, n * arch::side));
    REGARD_UNROLL
    for (RowStats& stats : stats_) stats = {-infinity, 0};
  }

  REGARD_DEVICE Step dot_products(Matrix k, int first_key) const {
    Step step;
    each_fragment(k, first_key, [&](int keys, int columns, arch::SharedFragment from) {
      Arch::template multiply<T>(step.fragment[keys], q_[columns], Arch::load_right(from));
    });
    return step;
  }

  REGARD_DEVICE void add(Step scores, Matrix v, int first_key) {
    raise_maxima(scores);
    scores.each([&](float& x, int r, int) {
      x = weight_of<gpu::Math<Arch>>(x, stats_[r].max);
      stats_[r].sum += x;
    });
    typename Arch::Left weights[Step::fragments];
    REGARD_UNROLL
    for (int n = 0; n < Step::fragments; ++n) weights[n] = Arch::template to_left<T>(scores.fragment[n]);
    each_fragment(v, first_key, [&](int keys, int columns, arch::SharedFragment from) {
      Arch::template multiply<T>(out_[columns], weights[keys], Arch::load_right_transposed(from));
    });
  }

  // Of this lane's row `r`. All of a wave's lanes must call it together.
  REGARD_DEVICE RowStats stats(int r) const {
    return {stats_[r].max, arch::reduce<Arch, Layout::row_lanes>(stats_[r].sum, arch::Sum{})};
  }

  REGARD_DEVICE const Sums& out(int fragment) const { return out_[fragment]; }

 private:
  static constexpr int fragments = Dim / arch::side;

  template <class Action>
  REGARD_DEVICE static void each_fragment(Matrix matrix, int first_key, Action action) {
    REGARD_UNROLL
    for (int columns = 0; columns < fragments; ++columns) {
      REGARD_UNROLL
      for (int keys = 0; keys < Step::fragments; ++keys) {
        action(keys, columns, matrix.fragment(first_key + keys * arch::side, columns * arch::side));
      }
    }
  }

  // After the first few keys a maximum rarely grows, so one vote usually settles it.
  REGARD_DEVICE void raise_maxima(Step& scores) {
    float max[Layout::rows];
    REGARD_UNROLL
    for (float& value : max) value = -infinity;
    scores.each([&](float x, int r, int) { max[r] = arch::Greatest{}(max[r], x); });
    bool grows = false;
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      grows |= max[r] > stats_[r].max;
      max[r] = arch::Greatest{}(max[r], stats_[r].max);
    }
    if (!Arch::any(grows)) return;
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const float raised = arch::reduce<Arch, Layout::row_lanes>(max[r], arch::Greatest{});
      const float factor = weight_of<gpu::Math<Arch>>(stats_[r].max, raised);
      stats_[r] = {raised, stats_[r].sum * factor};
      REGARD_UNROLL
      for (Sums& sums : out_) {
        REGARD_UNROLL
        for (float& x : sums.at[r]) x *= factor;
      }
    }
  }

  typename Arch::Left q_[fragments];
  Sums out_[fragments] = {};
  RowStats stats_[Layout::rows];  // each sum is over this lane's columns alone
};

}  // namespace regard::decode
