// The online softmax of one wave's 16 rows: their queries, running max and sum, and unnormalised output.
#pragma once

#include "backends/decode/queries.hpp"
#include "backends/decode/scores.hpp"
#include "backends/gpu/partial.hpp"

namespace regard::decode {

// `T` is the type of the products.
template <class Arch, class T, Tiling tiling>
class RunningRows {
 public:
  using Layout = typename Arch::Layout;
  using Sums = typename Arch::Sums;
  using Matrix = typename Stage<tiling>::Matrix;
  using Step = Scores<Arch, tiling.step_keys()>;
  using Mine = Columns<Arch, tiling>;

  // With an e4m3 cache the weights are rounded to float16 even for a bfloat16 q. They are first scaled up by
  // this, so that small ones do not underflow, and the caller divides `out` by it.
  static constexpr float weight_scale = tiling.e4m3 ? 0x1p15F : 1;

  REGARD_DEVICE explicit RunningRows(const Queries<Arch, tiling>& queries) : q_(queries) {
    REGARD_UNROLL
    for (RowStats& stats : stats_) stats = {-infinity, 0};
  }

  // q * transpose(k) for one step of keys. In a wide block all waves must call it together, with a barrier
  // between calls.
  REGARD_DEVICE Step dot_products(Matrix k, int first_key) const {
    Step step;
    each_operand<Arch::load_right, 0, Mine::of_k>(k, first_key, [&](int keys, int n, const auto& operand) {
      Arch::template multiply<T>(step.fragment[keys], q_.fragment[n], operand);
    });
    if constexpr (tiling.e4m3) step.each([&](float& x, int r, int) { x *= q_.factor[r]; });
    if constexpr (tiling.wide()) sum_over_waves(step);
    return step;
  }

  // Takes a step's scores into the softmax, and adds their weighted values to the output.
  REGARD_DEVICE void add(Step scores, Matrix v, int first_key) {
    raise_maxima(scores);
    scores.each([&](float& x, int r, int) {
      x = weight_of<gpu::Math<Arch>>(x, stats_[r].max);
      stats_[r].sum += x;
      if constexpr (tiling.e4m3) x *= weight_scale;
    });
    typename Arch::Left weights[Step::fragments];
    REGARD_UNROLL
    for (int n = 0; n < Step::fragments; ++n) weights[n] = Arch::template to_left<T>(scores.fragment[n]);
    each_operand<Arch::load_right_transposed, tiling.k_width(), Mine::of_v>(
        v, first_key, [&](int keys, int n, const auto& operand) {
          Arch::template multiply<T>(out_[n], weights[keys], operand);
        });
  }

  // The max and sum of this lane's row `r`. All of a wave's lanes must call it together.
  REGARD_DEVICE RowStats stats(int r) const {
    return {stats_[r].max, arch::reduce<Arch, Layout::row_lanes>(stats_[r].sum, arch::Sum{})};
  }

  REGARD_DEVICE const Sums& out(int fragment) const { return out_[fragment]; }

  // The column of v for this lane's element `c` of `out(fragment)`.
  REGARD_DEVICE static int column_of(int fragment, int c) {
    constexpr int packing = tiling.packing();
    const int unit =
        Mine::first(fragment / packing) + Layout::first_column(Arch::lane()) + Layout::column_step(c);
    return unit * packing + fragment % packing;
  }

 private:
  // A fragment of e4m3 gives two operands: its even columns, and its odd ones.
  template <auto load, int FirstColumn, int Fragments, class Action>
  REGARD_DEVICE static void each_operand(Matrix matrix, int first_key, Action action) {
    REGARD_UNROLL
    for (int n = 0; n < Fragments; ++n) {
      REGARD_UNROLL
      for (int keys = 0; keys < Step::fragments; ++keys) {
        const auto operand =
            load(matrix.fragment(first_key + keys * arch::side, FirstColumn + Mine::first(n)));
        if constexpr (tiling.e4m3) {
          action(keys, 2 * n, Arch::widen_bytes(operand, 0));
          action(keys, 2 * n + 1, Arch::widen_bytes(operand, 1));
        } else {
          action(keys, n, operand);
        }
      }
    }
  }

  // Sums the waves' partial dot products, each over its own columns. Every wave adds them in the same order,
  // and so gets the same bits.
  REGARD_DEVICE static void sum_over_waves(Step& step) {
    using Quad = Elements<float>;
    static_assert(Layout::columns == Quad::count);
    constexpr int quads = Step::fragments * Layout::rows;
    const auto place = [](int wave, int n) {
      return ((wave * quads + n) * Arch::wave_size + Arch::lane()) * sizeof(Quad);
    };
    const auto row = [&](int n) { return step.fragment[n / Layout::rows].at[n % Layout::rows]; };
    REGARD_UNROLL
    for (int n = 0; n < quads; ++n)
      Arch::store_shared(place(Arch::wave(), n), Quad{{row(n)[0], row(n)[1], row(n)[2], row(n)[3]}});
    Arch::barrier();
    step = {};
    REGARD_UNROLL
    for (int n = 0; n < block_waves * quads; ++n) {
      const auto part = Arch::template load_shared<Quad>(place(n / quads, n % quads));
      REGARD_UNROLL
      for (int c = 0; c < Quad::count; ++c) row(n % quads)[c] += part.at[c];
    }
  }

  // Updates the running maxima, and rescales the sums and the output. After the first few keys a maximum
  // rarely grows, so one vote usually skips all of that.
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

  Queries<Arch, tiling> q_;
  Sums out_[Mine::of_v * tiling.packing()] = {};
  RowStats stats_[Layout::rows];  // each sum is over this lane's columns alone
};

}  // namespace regard::decode
