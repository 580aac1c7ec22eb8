// A `TangentBlock` for sm_90. Two warpgroups multiply by wgmma, whose lanes hold what those of mma.sync do,
// and each step's operands are fetched during the step before.
#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/sm90/tma.cuh"
#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/tile/tangent_block.hpp"

namespace regard::tile {

template <Config config>
class WarpgroupBlock : public TangentBlock<cuda::Arch, config> {
  using Arch = cuda::Arch;
  using Base = TangentBlock<Arch, config>;
  using T = typename Base::T;
  using Depth = sm90::Depth;
  static_assert(config.warpgroups && config.waves == 2 * sm90::group_warps && config.wave_rows() == side);

 public:
  using Base::Base;

  struct Weights {
    sm90::PackedFragment<T, config.columns> packed;

    REGARD_SM90 explicit Weights(typename Base::Scores tile) {
      const auto fragment = fragment_of(tile);
      sm90::unrolled<config.columns / side>([&](int slice) { packed.pack(fragment, slice); });
    }
  };

  template <class Visit>
  REGARD_SM90 void walk(Visit visit) {
    Step step = this->first_step();
    this->fetch_own(0);
    fetch(step, stage_);
    REGARD_NO_UNROLL
    while (step.exists) {
      const Step next = this->step_after(step);
      Arch::commit_copies();
      Arch::wait_for_copies<0>();
      sm90::fence_async_proxy();
      Arch::barrier();
      // The groups fetch at different times, so that one's arithmetic then falls under the other's products.
      if (group() == 1) fetch(next, stage_ ^ 1);
      const typename Base::Tiles tiles = products();
      if (group() == 0) fetch(next, stage_ ^ 1);
      visit(step, tiles);
      step = next;
      stage_ ^= 1;
    }
  }

  template <int Columns>
  REGARD_SM90 void add(Tile<Arch, side, Columns>& sums, Weights weights, Operand operand) const {
    auto fragment = fragment_of(sums);
    const auto rows = operand_of_other<Depth::rows>(operand);
    sm90::pin_all(fragment, weights.packed);
    sm90::fence_products();
    sm90::unrolled<config.columns / side>(
        [&](int n) { sm90::start_slice(fragment, weights.packed, rows, n); });
    sm90::commit_products();
    sm90::wait_for_products<0>(fragment, weights.packed);
    copy(fragment, sums);
  }

 private:
  // Whether it has been started tells the first product of a sum from the second.
  struct Sum {
    sm90::Fragment<config.columns> fragment;
    bool started = false;
  };

  REGARD_SM90 static int group() { return sm90::uniform(Arch::wave() / sm90::group_warps); }

  REGARD_SM90 static uint32_t address_of(arch::SharedAddress offset) {
    extern __shared__ __align__(1024) uint8_t memory[];
    return sm90::shared_address(memory) + offset;
  }

  template <Depth Along>
  REGARD_SM90 sm90::SharedOperand<config.columns, Along> operand_of_other(Operand operand) const {
    return {address_of(Base::other_operand(operand, sm90::uniform(stage_)).start)};
  }

  template <int Columns>
  REGARD_SM90 static float& element(Tile<Arch, side, Columns>& tile, int i) {
    return tile(sm90::half_of(i), i / 4 * 2 + i % 2);
  }

  template <int Columns>
  REGARD_SM90 static sm90::Fragment<Columns> fragment_of(Tile<Arch, side, Columns>& tile) {
    sm90::Fragment<Columns> fragment;
    fragment.each([&](float& x, int i) { x = element(tile, i); });
    return fragment;
  }

  template <int Columns>
  REGARD_SM90 static void copy(sm90::Fragment<Columns>& from, Tile<Arch, side, Columns>& to) {
    from.each([&](float x, int i) { element(to, i) = x; });
  }

  REGARD_SM90 void fetch(Step step, int stage) const {
    if (!step.exists) return;
    this->fetch_other(step, 0, stage);
    const int64_t query = int64_t{step.tile} * config.columns + Arch::thread();
    if (!config.owns_keys() || Arch::thread() >= config.columns || query >= this->other().length) return;
    const auto prefetch = [&](const View& terms) {
      sm90::prefetch(terms.at<float>(
          terms.offset(this->batch(), this->query_head(step), this->other().first_row + query)));
    };
    prefetch(this->params().query_terms);
    prefetch(this->params().tangent_terms);
  }

  REGARD_SM90 typename Base::Tiles products() const {
    typename Base::template TilesOf<Sum> sums;
    const int first_row = group() * sm90::group_rows;
    sm90::fence_products();
    Base::for_each_product(sums, [&](Sum& sum, Operand own, Operand of_other) {
      const sm90::SharedOperand<config.rows, Depth::columns> left{
          address_of(Base::own_operand(own).from_row(first_row).start)};
      const auto right = operand_of_other<Depth::columns>(of_other);
      sm90::unrolled<config.piece / side>([&](int n) {
        sm90::Wgmma<config.columns>::template from_shared<T, 0, 0>(sum.fragment, left.descriptor(n),
                                                                   right.descriptor(n), sum.started || n > 0);
      });
      sum.started = true;
    });
    sm90::commit_products();
    sm90::wait_for_products<0>();

    typename Base::Tiles tiles;
    const auto take = [](Sum& sum, typename Base::Scores& tile) {
      if (!sum.started) return;
      sum.fragment.pin();
      copy(sum.fragment, tile);
    };
    take(sums.x, tiles.x);
    take(sums.tx, tiles.tx);
    take(sums.dx, tiles.dx);
    take(sums.tdx, tiles.tdx);
    return tiles;
  }

  int stage_ = 0;
};

}  // namespace regard::tile
