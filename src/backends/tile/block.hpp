// What the attention kernels have in common: a strip of tokens, its operands in shared memory, and the ways
// to fetch and multiply them.
#pragma once

#include "backends/tile/fetch.hpp"
#include "backends/tile/keep_bits.hpp"
#include "backends/tile/scores.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Block : public Strip<Arch, config> {
 public:
  using T = ElementOf<config.type>;
  using Scores = Tile<Arch, config.wave_rows(), config.wave_columns()>;
  using Weights = tile::Weights<Arch, T, config.wave_rows(), config.columns>;

  // The shared memory of the tensors of `Params` with the same names.
  REGARD_DEVICE static auto own_qk() { return Staged<T, config.rows, config.dim>{shared().own_qk}; }
  REGARD_DEVICE static auto own_vo() { return Staged<T, config.rows, config.dim_v>{shared().own_vo}; }
  REGARD_DEVICE static auto other_qk(int stage = 0) {
    return Staged<T, config.columns, config.dim>{shared().other_qk}.in_stage(stage);
  }
  REGARD_DEVICE static auto other_vo(int stage = 0) {
    return Staged<T, config.columns, config.dim_v>{shared().other_vo}.in_stage(stage);
  }
  REGARD_DEVICE static constexpr SharedPlan shared() { return SharedPlan(config); }

  REGARD_DEVICE Block(const Params& params, const Assignment& assignment)
      : Strip<Arch, config>(params, assignment), params_(params), slice_(assignment.slice) {}

  REGARD_DEVICE int32_t slice() const { return slice_; }
  REGARD_DEVICE static int block_row(int r) { return config.first_row(Arch::wave()) + Scores::row(r); }
  REGARD_DEVICE bool drops() const { return config.has_options() && params_.problem.dropout.active; }

  // A buffer may be fetched into once a barrier has followed its last use.
  REGARD_DEVICE void fetch_own_qk() const {
    start_fetch(own_qk(), this->own_region(params_.own.qk)).finish();
  }
  REGARD_DEVICE void fetch_own_vo() const {
    start_fetch(own_vo(), this->own_region(params_.own.vo)).finish();
  }

  // These return a `Fetch`, which the caller must finish. For a step that does not exist, they start nothing.
  [[nodiscard]] REGARD_DEVICE auto fetch_other_qk(Step step, int stage = 0) const {
    return fetch_other(other_qk(stage), params_.other.qk, step, slice_ * config.dim);
  }
  [[nodiscard]] REGARD_DEVICE auto fetch_other_vo(Step step, int stage = 0) const {
    return fetch_other(other_vo(stage), params_.other.vo, step, slice_ * config.dim_v);
  }

  // Finishes these fetches, waits for the copies of all finished fetches, and ends with a barrier.
  template <class... Fetches>
  REGARD_DEVICE static void arrive(Fetches... fetches) {
    (fetches.finish(), ...);
    Arch::commit_copies();
    Arch::template wait_for_copies<0>();
    Arch::barrier();
  }

  REGARD_DEVICE static Scores qk_products(int stage = 0) { return products(own_qk(), other_qk(stage)); }
  REGARD_DEVICE static Scores vo_products(int stage = 0) { return products(own_vo(), other_vo(stage)); }

  // The same for a pieced kernel. They fetch their own operands, and all finished fetches arrive too.
  REGARD_DEVICE Scores pieced_qk_products(Step step) const {
    return pieced_products(params_.own.qk, params_.other.qk, step);
  }
  REGARD_DEVICE Scores pieced_vo_products(Step step) const {
    return pieced_products(params_.own.vo, params_.other.vo, step);
  }

  // After `arrive` has followed the last product.
  REGARD_DEVICE void write_qk(Tile<Arch, config.wave_rows(), config.dim>& tile) const {
    write_tile<T, config.waves, config.family>(
        tile, this->own_region(params_.results.qk, slice_ * config.dim), shared().result_qk);
  }
  REGARD_DEVICE void write_vo(Tile<Arch, config.wave_rows(), config.dim_v>& tile) const {
    write_tile<T, config.waves, config.family>(
        tile, this->own_region(params_.results.vo, slice_ * config.dim_v), shared().result_vo);
  }

  // Applies the scale and dropout's factor, and writes the gradients. One that is not asked for has no
  // columns.
  REGARD_DEVICE void write_gradients(Tile<Arch, config.wave_rows(), config.dim>& dqk,
                                     Tile<Arch, config.wave_rows(), config.dim_v>& dvo) const {
    const Problem& problem = params_.problem;
    if constexpr (config.writes_qk()) {
      dqk.for_each([&](float& x, int, int) { x *= problem.scale; });
      write_qk(dqk);
    }
    if constexpr (config.writes_vo()) {
      if (drops()) dvo.for_each([&](float& x, int, int) { x *= problem.dropout.keep_scale; });
      write_vo(dvo);
    }
  }

  // Calls write(address, r) for each of the lane's rows in a view that has a row for each query. Of the lanes
  // and slices that share a row, one does.
  template <class Write>
  REGARD_DEVICE void write_rows(const View& view, Write write) const {
    if (!view.given() || (Arch::lane() & Arch::Layout::row_lanes) != 0 || slice_ != 0) return;
    const int64_t token = int64_t{this->own().first_row} + this->first_token() + block_row(0);
    float* first = view.at<float>(view.offset(this->batch(), this->query_head({}), token));
    REGARD_UNROLL
    for (int r = 0; r < Scores::lane_rows; ++r) {
      if (block_row(r) < this->rows()) write(first + Scores::row_step(r) * view.row_stride, r);
    }
  }

  // The sink of the lane's row r. It is -inf for padding, and where there are no sinks.
  REGARD_DEVICE float sink_of(int r) const {
    const View& sinks = params_.problem.sinks;
    if (!sinks.given() || this->row_token(block_row(r)).segment == SegmentToken::padding) return -infinity;
    return gpu::load_float<Arch>(sinks, sinks.offset(0, this->query_head({})));
  }

 protected:
  using Lanes = LaneGrid<Arch, config.waves>;

  template <int Rows, int Columns>
  using FetchOf = Fetch<Arch, config.waves, T, Rows, Columns>;

  template <int Rows, int Columns>
  REGARD_DEVICE static auto start_fetch(Staged<T, Rows, Columns> to, const Region& from) {
    FetchOf<Rows, Columns> fetch;
    fetch.start(to, from, !config.has_options() || from.tensor.chunked, [&](int down, bool chunked) {
      return from.at<const T>(Lanes::row(), Lanes::column(), chunked) + down * from.tensor.view.row_stride;
    });
    return fetch;
  }

  template <int Rows, int Columns>
  REGARD_DEVICE FetchOf<Rows, Columns> fetch_other(Staged<T, Rows, Columns> to, const Tensor& tensor,
                                                   Step step, int32_t first_column) const {
    if (!step.exists) return {};
    Region from = this->other_region(tensor, step, first_column);
    // Forward hides scores by selecting, which drops a NaN of k's.
    if (config.job == Job::out && &tensor == &params_.other.qk) from.tokens = nullptr;
    if constexpr (config.has_options() && config.job == Job::out) {
      const Paging& paging = params_.problem.paging;
      if (tensor.view.dtype == DType::e4m3) {
        widen_e4m3<Arch, config.waves>(to, from, paging);
        return {};
      }
      if (paging.given()) {
        FetchOf<Rows, Columns> fetch;
        fetch.start(to, from, tensor.chunked, [&](int down, bool /*chunked*/) {
          return from.in_page<const T>(paging, Lanes::row() + down, Lanes::column());
        });
        return fetch;
      }
    }
    return start_fetch(to, from);
  }

 private:
  template <class Own, class Other>
  REGARD_DEVICE static Scores products(Own own, Other other) {
    Scores sums{};
    add_dot_products<config.owns_keys()>(sums, own.from_row(config.first_row(Arch::wave())),
                                         other.from_row(config.first_column(Arch::wave())));
    return sums;
  }

  REGARD_DEVICE Scores pieced_products(const Tensor& own, const Tensor& other, Step step) const {
    const Staged<T, config.rows, config.piece> own_piece{shared().own_piece};
    const Staged<T, config.columns, config.piece> other_piece{shared().other_piece};
    Scores sums{};
    REGARD_NO_UNROLL
    for (int column = 0; column < own.columns; column += config.piece) {
      arrive(start_fetch(own_piece, this->own_region(own, column)),
             fetch_other(other_piece, other, step, column));
      add_dot_products<config.owns_keys()>(sums, own_piece.from_row(config.first_row(Arch::wave())),
                                           other_piece);
      Arch::barrier();
    }
    return sums;
  }

  const Params& params_;
  int32_t slice_;
};

}  // namespace regard::tile
