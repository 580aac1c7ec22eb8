// What the attention kernels have in common: a strip of tokens, its operands in shared memory, and the ways
// to fetch and multiply them.
#pragma once

#include "backends/tile/keep_bits.hpp"
#include "backends/tile/scores.hpp"

namespace regard::tile {

template <class Arch, Config config>
class Block : public Strip<Arch, config> {
 public:
  using T = ElementOf<config.type>;
  using Scores = Tile<Arch, config.wave_rows(), config.columns>;
  using Weights = tile::Weights<Arch, T, config.wave_rows(), config.columns>;

  // The shared memory of the tensors of `Params` with the same names.
  REGARD_DEVICE static auto own_qk() { return Staged<T, config.rows, config.dim>{shared().own_qk}; }
  REGARD_DEVICE static auto own_vo() { return Staged<T, config.rows, config.dim_v>{shared().own_vo}; }
  REGARD_DEVICE static auto other_qk() { return Staged<T, config.columns, config.dim>{shared().other_qk}; }
  REGARD_DEVICE static auto other_vo() { return Staged<T, config.columns, config.dim_v>{shared().other_vo}; }
  REGARD_DEVICE static constexpr SharedPlan shared() { return SharedPlan(config); }

  REGARD_DEVICE Block(const Params& params, const Assignment& assignment)
      : Strip<Arch, config>(params, assignment), params_(params), slice_(assignment.slice) {}

  REGARD_DEVICE const Params& params() const { return params_; }
  REGARD_DEVICE bool has_first_slice() const { return slice_ == 0; }
  REGARD_DEVICE bool drops() const { return config.general() && params_.problem.dropout.active; }

  // A buffer may be fetched into once a barrier has followed its last use.
  REGARD_DEVICE void fetch_own_qk() const { Fetch::fetch(own_qk(), this->own_region(params_.own.qk)); }
  REGARD_DEVICE void fetch_own_vo() const { Fetch::fetch(own_vo(), this->own_region(params_.own.vo)); }
  REGARD_DEVICE void fetch_other_qk(Step step) const {
    fetch_other(other_qk(), this->other_region(params_.other.qk, step, slice_ * config.dim));
  }
  REGARD_DEVICE void fetch_other_vo(Step step) const {
    fetch_other(other_vo(), this->other_region(params_.other.vo, step, slice_ * config.dim_v));
  }
  // Waits for all fetches, and is a barrier.
  REGARD_DEVICE static void arrive() { Fetch::arrive(); }

  REGARD_DEVICE static Scores qk_products() { return products(own_qk(), other_qk()); }
  REGARD_DEVICE static Scores vo_products() { return products(own_vo(), other_vo()); }

  // The same for a pieced kernel. They fetch their own operands, and all earlier fetches arrive too.
  REGARD_DEVICE Scores pieced_qk_products(Step step) const {
    return pieced_products(params_.own.qk, params_.other.qk, step);
  }
  REGARD_DEVICE Scores pieced_vo_products(Step step) const {
    return pieced_products(params_.own.vo, params_.other.vo, step);
  }

  // After `arrive` has followed the last product.
  REGARD_DEVICE void write_qk(Tile<Arch, config.wave_rows(), config.dim>& tile) const {
    write_tile<T, config.waves, config.features>(
        tile, this->own_region(params_.results.qk, slice_ * config.dim), shared().result_qk);
  }
  REGARD_DEVICE void write_vo(Tile<Arch, config.wave_rows(), config.dim_v>& tile) const {
    write_tile<T, config.waves, config.features>(
        tile, this->own_region(params_.results.vo, slice_ * config.dim_v), shared().result_vo);
  }

 private:
  using Fetch = Fetcher<Arch, T, config.waves, config.features>;

  template <class Buffer>
  REGARD_DEVICE void fetch_other(Buffer to, const Region& from) const {
    if constexpr (config.job == Job::out) {
      Fetch::fetch(to, from, params_.problem.paging);
    } else {
      Fetch::fetch(to, from);
    }
  }

  template <class Own, class Other>
  REGARD_DEVICE static Scores products(Own own, Other other) {
    Scores sums{};
    add_dot_products<config.owns_keys()>(sums, own, other);
    return sums;
  }

  REGARD_DEVICE Scores pieced_products(const Tensor& own, const Tensor& other, Step step) const {
    const Staged<T, config.rows, config.piece> own_piece{shared().own_piece};
    const Staged<T, config.columns, config.piece> other_piece{shared().other_piece};
    Scores sums{};
    REGARD_NO_UNROLL
    for (int column = 0; column < own.columns; column += config.piece) {
      Fetch::fetch(own_piece, this->own_region(own, column));
      fetch_other(other_piece, this->other_region(other, step, column));
      arrive();
      add_dot_products<config.owns_keys()>(sums, own_piece, other_piece);
      Arch::barrier();
    }
    return sums;
  }

  const Params& params_;
  int32_t slice_;
};

// Gives the class `Work`, which does one block's job, the form of a kernel.
template <class Work, Config config>
struct BlockKernel {
  using Params = tile::Params;
  static constexpr int waves = config.waves;
  static constexpr int resident_blocks = config.resident_blocks;

  REGARD_DEVICE static void run(const Params& params, int64_t block) { Work(params, block).run(); }
};

}  // namespace regard::tile
