// The fifth product of the fused backward: dq += ds · k, in a kernel that owns keys. Every tile of keys adds
// its share to float32 sums in global memory.
//
// A tile of dq sums over all the block's keys, so the warpgroups exchange ds through shared memory. The
// product runs one step late, so that neither warpgroup waits for the other's half of ds. Each warpgroup
// leaves its piece of the result in shared memory, and a producer warp adds that to the sums by a bulk
// reduction.
#pragma once

#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <class Element, Tiling T>
class FusedDq {
 public:
  using Piece = Fragment<DqPiece<T>::columns>;

  REGARD_SM90 FusedDq(Shared<T>& shared, Consumer consumer) : shared_(shared), consumer_(consumer) {}

  // Returns once every warpgroup has written step n's ds, and has finished reading that of step n - 1.
  REGARD_SM90 void await_ds(uint32_t n) { shared_.ds_written.wait(n); }

  REGARD_SM90 void write_ds(uint32_t n, const PackedFragment<Element, T.columns>& ds, int slice) {
    shared_.ds[n].write(consumer_.first_row(), 16 * slice, ds.pair + 4 * slice);
  }

  // Starts this warpgroup's piece of step n's dq. The two warpgroups divide the tile along its queries or
  // along the head dim, whichever is more than 64 long.
  REGARD_SM90 void start(Piece& piece, uint32_t n, uint32_t own) {
    static_assert(!T.stages_results() && T.groups == T.columns / group_rows * ceil_div(T.dim, panel_columns));
    const int query_panel = T.columns > group_rows ? consumer_.group : 0;
    const uint32_t keys = shared_.own_qk[own - consumer_.group].panel(consumer_.group - query_panel);
    start_product<Element, T.rows()>(piece, shared_.ds[n].template operand<Depth::rows>(query_panel),
                                     StackedOperand<SharedTile<group_rows, T.dim>>{keys});
    keep_order();
    // This publishes the ds just written. The fence is slow, but here the running products hide it.
    fence_async_proxy();
  }

  // Waits for the previous step's piece, and hands it over. In an item's first step that product is
  // meaningless, and is discarded. It runs anyway, since ptxas serialises all products if a branch decides
  // whether one starts.
  REGARD_SM90 void end_step(Piece& piece, uint32_t n, bool first) {
    if (!first) shared_.dq_ring.acquire(use_of(n - 1));
    wait_for_products<0>(piece);
    shared_.ds_written.arrive();
    if (!first) hand_over(piece, n - 1);
  }

  // Computes the last step's piece, which no later step will, and frees the own tiles.
  REGARD_SM90 void end_item(uint32_t n, uint32_t own) {
    Piece piece;
    await_ds(n);
    start(piece, n, own);
    shared_.dq_ring.acquire(use_of(n));
    wait_for_products<0>(piece);
    unrolled<T.groups>([&](int group) { shared_.own_ring.release(own - consumer_.group + group); });
    hand_over(piece, n);
  }

 private:
  REGARD_SM90 uint32_t use_of(uint32_t n) const { return n * T.groups + consumer_.group; }

  REGARD_SM90 void hand_over(const Piece& piece, uint32_t n) {
    auto& values = shared_.dq[consumer_.group * group_warps + consumer_.warp].value;
    const int me = lane();
    unrolled<Piece::size / 4>([&](int k) { values[k][me] = piece.four(k); });
    shared_.dq_ring.full(use_of(n)).arrive();
  }

  Shared<T>& shared_;
  Consumer consumer_;
};

// The main loop of the producer warp that adds each piece to the sums in global memory.
template <Tiling T>
REGARD_SM90 void add_dq_pieces(const Params& params, Shared<T>& shared) {
  constexpr int bytes = group_warps * sizeof(DqPiece<T>);
  shared.follow_steps([&](uint32_t n, StepFlags) {
    const Step& step = shared.steps[n];
    const int64_t tile = params.dq_sums.tile(step.batch, step.head, step.other.row, T.columns);
    const bool real = step.other.count > 0;
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      shared.dq_ring.wait(n * T.groups + group);
      fence_async_proxy();
      if (real && elected())
        start_bulk_add(params.dq_sums.data + (tile * T.groups + group) * (bytes / 4),
                       &shared.dq[group * group_warps], bytes);
      wait_for_bulk_sources();
      shared.dq_ring.release(n * T.groups + group);
    }
  });
}

}  // namespace regard::hopper
