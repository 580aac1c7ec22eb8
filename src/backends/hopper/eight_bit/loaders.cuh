// The three producer warps besides the scheduler: they load keys, load values and prefetch queries.
#pragma once

#include "backends/hopper/eight_bit/queries.cuh"

namespace regard::hopper::eight_bit {

template <Kernel K>
REGARD_SM90 void load_keys(const KernelParams& params, Memory<K>& memory) {
  const Staged& staged = params.staged;
  const bool in_place = !K.rounds() && !staged.has_keys;
  memory.follow_steps([&](uint32_t n, StepFlags) {
    const Step& step = memory.steps[n];
    const int32_t tile = staged.tile_of(step.batch, step.other.row);
    const Box box(params.common.other_qk, in_place ? step.batch : tile, step.kv_head,
                  in_place ? step.other.row : 0, step.other.count);
    memory.qk_ring.acquire(n);
    if (elected()) {
      Mbarrier& landed = memory.qk_ring.full(n);
      landed.arrive_expecting(sizeof(memory.keys[n]) + (K.rounds() ? sizeof(TileUnit) : 0));
      box.load(memory.keys[n], landed);
      if constexpr (K.rounds())
        start_bulk_load(memory.key_units[n], staged.key_units + staged.index(step.kv_head, tile), landed);
    }
    __syncwarp();
  });
}

template <Kernel K>
REGARD_SM90 void load_values(const Staged& staged, Memory<K>& memory) {
  memory.follow_steps([&](uint32_t n, StepFlags) {
    const Step& step = memory.steps[n];
    constexpr int bytes = sizeof(memory.values[n]);
    const int64_t index = staged.index(step.kv_head, staged.tile_of(step.batch, step.other.row));
    memory.vo_ring.acquire(n);
    if (elected()) {
      memory.vo_ring.full(n).arrive_expecting(bytes);
      start_bulk_load(memory.values[n], staged.values + index * bytes, memory.vo_ring.full(n));
    }
    __syncwarp();
  });
}

// The scheduler is several steps ahead, so the consumers will find their queries in L2.
template <Kernel K>
REGARD_SM90 void prefetch_queries(const Params& params, Memory<K>& memory) {
  using Element = std::conditional_t<K.rounds(), uint16_t, uint8_t>;
  constexpr int line = 128 / sizeof(Element);
  memory.follow_steps([&](uint32_t n, StepFlags flags) {
    if (!flags.first()) return;
    const Step& step = memory.steps[n];
    const Divisor heads = params.schedule.packed_heads;
#pragma unroll 1
    for (int32_t row = lane(); row < step.own.count * heads.value(); row += warp_size) {
      const Element* start = query_row<Element>(params, step, {row / heads, row % heads});
#pragma unroll 1
      for (int column = 0; column < params.problem.dim; column += line) prefetch_to_l2(start + column);
    }
  });
}

}  // namespace regard::hopper::eight_bit
