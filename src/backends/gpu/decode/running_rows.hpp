// One wave's fragment of rows, as the keys go by: the queries, the online softmax and the output.
#pragma once

#include "backends/gpu/decode/loader.hpp"
#include "backends/gpu/decode/partial.hpp"

namespace regard::gpu::decode {

template <class Arch, class T, int Dim>
class RunningRows {
 public:
  using Layout = typename Arch::Layout;
  using Sums = typename Arch::Sums;
  using Matrix = typename Stage<Dim>::Matrix;

  REGARD_DEVICE RunningRows(arch::SharedMatrix<tile_rows, Dim> queries, int first_row) {
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) q_[n] = Arch::load_left(queries.fragment(first_row, n * arch::side));
    REGARD_UNROLL
    for (RowStats& stats : stats_) stats = {-infinity, 0};
  }

  // With a fragment of keys.
  REGARD_DEVICE Sums dot_products(Matrix k, int first_key) const {
    Sums sums{};
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) {
      Arch::template multiply<T>(sums, q_[n], Arch::load_right(k.fragment(first_key, n * arch::side)));
    }
    return sums;
  }

  REGARD_DEVICE void add(Sums scores, Matrix v, int first_key) {
    raise_maxima(scores);
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      REGARD_UNROLL
      for (float& x : scores.at[r]) {
        x = weight_of<Arch>(x, stats_[r].max);
        stats_[r].sum += x;
      }
    }
    const typename Arch::Left weights = Arch::template to_left<T>(scores);
    REGARD_UNROLL
    for (int n = 0; n < fragments; ++n) {
      Arch::template multiply<T>(out_[n], weights,
                                 Arch::load_right_transposed(v.fragment(first_key, n * arch::side)));
    }
  }

  // Wave. Of this lane's row `r`.
  REGARD_DEVICE RowStats stats(int r) const {
    return {stats_[r].max, arch::reduce<Arch, Layout::row_lanes>(stats_[r].sum, arch::Sum{})};
  }

  REGARD_DEVICE const Sums& out(int fragment) const { return out_[fragment]; }

 private:
  static constexpr int fragments = Dim / arch::side;

  // After the first few keys a maximum rarely grows, so one vote usually settles it.
  REGARD_DEVICE void raise_maxima(const Sums& scores) {
    float max[Layout::rows];
    bool grows = false;
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      max[r] = stats_[r].max;
      REGARD_UNROLL
      for (const float x : scores.at[r]) max[r] = arch::Greatest{}(max[r], x);
      grows |= max[r] > stats_[r].max;
    }
    if (!Arch::any(grows)) return;
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const float raised = arch::reduce<Arch, Layout::row_lanes>(max[r], arch::Greatest{});
      const float factor = weight_of<Arch>(stats_[r].max, raised);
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

}  // namespace regard::gpu::decode
