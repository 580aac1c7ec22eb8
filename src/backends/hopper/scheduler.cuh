// The warp that takes items and turns each into steps, one for every other tile that is not hidden.
// It alone knows of tickets, lengths and offsets.
#pragma once

#include "arch/cuda/sm90/tma.cuh"
#include "backends/hopper/order.cuh"
#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <Tiling T>
class Scheduler {
 public:
  REGARD_SM90 Scheduler(const Params& params, Shared<T>& shared) : params_(params), shared_(shared) {}

  REGARD_SM90 void run() {
    ItemOrder<T> order(params_);
    Item item{};
    for (uint32_t ticket = blockIdx.x; order.find(ticket, item); ticket = next_ticket(ticket)) {
      begin(item);
      walk();
    }
    shared_.step_ring.acquire(steps_);
    shared_.steps[steps_].flags = StepFlags::stop_bit;
    shared_.step_ring.full(steps_).arrive();
  }

 private:
  // The other tokens that any of a warpgroup's rows sees, and those that all of them see.
  struct Reach {
    Interval any, all;
  };

  using Plan = ItemPlan<T.groups>;

  REGARD_SM90 uint32_t next_ticket(uint32_t ticket) const {
    if (params_.schedule.counter == nullptr) return ticket + gridDim.x;
    if (lane() == 0) ticket = gridDim.x + atomicAdd(params_.schedule.counter, 1);
    return uniform(ticket);
  }

  REGARD_SM90 void begin(Item item) {
    const Problem& problem = params_.problem;
    const Sequence sequence = sequence_of(problem, item.batch);
    const Span own = T.owns_queries() ? sequence.queries : sequence.keys;
    const int32_t begin = item.tile * T.rows();
    Plan& plan = shared_.plan;
    __syncwarp();
    plan.batch = item.batch;
    plan.unit = item.unit;
    plan.own = {begin, own.first_row + begin, lesser(own.length - begin, T.rows())};
    plan.other = T.owns_queries() ? sequence.keys : sequence.queries;
    plan.shift = T.owns_queries() ? sequence.shift : -sequence.shift;
    const int32_t parts = params_.schedule.parts;
    plan.kv_head = item.unit / (T.owns_queries() ? problem.group : parts);
    plan.heads = T.owns_queries() ? Interval{item.unit, item.unit + 1} : heads_of_part(item.unit, parts);
    prefetch_own();
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      const Reach reach = problem.segmented() ? reach_by_segments(group) : reach_by_position(group);
      plan.touched[group] = reach.any.tiles_touched(T.columns);
      plan.covered[group] =
          plan.own.count >= (group + 1) * group_rows ? reach.all.tiles_covered(T.columns) : Interval{};
    }
  }

  // `parts` divides the group.
  REGARD_SM90 Interval heads_of_part(int32_t unit, int32_t parts) const {
    const int32_t size = params_.problem.group / parts;
    return {unit * size, (unit + 1) * size};
  }

  // Own tiles are loaded at the last moment, since there may be just one buffer for them.
  REGARD_SM90 void prefetch_own() const {
    const Plan& plan = shared_.plan;
    if (!elected()) return;
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      const int32_t head = T.owns_queries() ? plan.unit : plan.kv_head;
      own_box(params_.own_first, plan.batch, head, plan.own, group).prefetch(T.dim);
      if constexpr (T.makes_ds())
        own_box(params_.own_second, plan.batch, head, plan.own, group).prefetch(T.dim_v);
      if (T.job == Job::dq && params_.makes_delta)
        own_box(params_.out, plan.batch, head, plan.own, group).prefetch(T.dim_v);
    }
  }

  REGARD_SM90 Reach reach_by_position(int group) const {
    const Plan& plan = shared_.plan;
    const int32_t count = lesser(plan.own.count - group * group_rows, group_rows);
    if (count <= 0) return {};
    const int32_t begin = plan.own.begin + group * group_rows;
    const Sight sight{band_seen<T>(params_.problem), plan.shift, plan.other.length};
    return {sight.of_any({begin, begin + count}), sight.of_all({begin, begin + count})};
  }

  REGARD_SM90 Reach reach_by_segments(int group) const {
    const Plan& plan = shared_.plan;
    Reach reach{{INT32_MAX, 0}, {0, INT32_MAX}};
    for (int part = 0; part < group_rows; part += warp_size) {
      const int row = group * group_rows + part + lane();
      if (row >= plan.own.count) break;
      const Interval sees =
          segment_token(params_.own_segments, own_side<T>(params_.problem), plan.batch, plan.own.begin + row)
              .sees;
      if (!sees.empty()) reach.any = {lesser(reach.any.begin, sees.begin), greater(reach.any.end, sees.end)};
      reach.all = reach.all & sees;
    }
    return {{__reduce_min_sync(all_lanes, reach.any.begin), __reduce_max_sync(all_lanes, reach.any.end)},
            {__reduce_max_sync(all_lanes, reach.all.begin), __reduce_min_sync(all_lanes, reach.all.end)}};
  }

  // Tiles go last to first, so that forward meets the diagonal, and likely the largest score, at once.
  REGARD_SM90 void walk() {
    const Plan& plan = shared_.plan;
    Interval tiles{INT32_MAX, 0};
    for (const Interval touched : plan.touched) {
      if (!touched.empty()) tiles = {lesser(tiles.begin, touched.begin), greater(tiles.end, touched.end)};
    }
    bool started = false;
    for (int32_t head = plan.heads.begin; head < plan.heads.end; ++head) {
      for (int32_t top = tiles.end - 1; top >= tiles.begin; top -= warp_size) {
        const uint32_t flags = classify(head, top - lane());
        for (uint32_t left = __ballot_sync(all_lanes, flags != 0); left != 0; left &= left - 1) {
          const int chosen = __ffs(static_cast<int>(left)) - 1;
          if (started) publish();
          draft(head, top - chosen,
                __shfl_sync(all_lanes, flags, chosen) | (started ? 0 : StepFlags::first_bit));
          started = true;
        }
      }
    }
    // An item that sees nothing still has results to write.
    if (!started) draft(plan.heads.begin, -1, StepFlags::first_bit);
    if (lane() == 0) shared_.steps[steps_].flags |= StepFlags::last_bit;
    publish();
  }

  // Each lane asks about a tile of its own.
  REGARD_SM90 uint32_t classify(int32_t head, int32_t tile) const {
    const Plan& plan = shared_.plan;
    uint32_t flags = 0;
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      if (!plan.touched[group].contains(tile)) continue;
      uint32_t found = some_visible;
      if constexpr (T.general()) found = survey(head, plan.own.begin / block_tokens + group, tile);
      if ((found & some_visible) == 0) continue;
      flags |= StepFlags::visible_bit(group);
      if ((found & some_hidden) != 0 || !plan.covered[group].contains(tile))
        flags |= StepFlags::masked_bit(group);
    }
    return flags;
  }

  // What the mask and the segments make of one block of own tokens against a tile.
  REGARD_SM90 uint32_t survey(int32_t head, int32_t own_block, int32_t tile) const {
    const Plan& plan = shared_.plan;
    const int32_t begin = tile * T.columns;
    const Interval blocks =
        Interval{begin, begin + lesser(T.columns, plan.other.length - begin)}.tiles_touched(block_tokens);
    uint32_t found = 0;
#pragma unroll 1
    for (int32_t block = blocks.begin; block < blocks.end; ++block) {
      uint32_t by_mask = some_visible;
      uint32_t by_segments = some_visible;
      if (params_.problem.mask.given()) by_mask = params_.mask.blocks(plan.batch, head, own_block, block);
      if (params_.own_segments.blocks != nullptr) by_segments = compare_segments(own_block, block);
      found |= (by_mask & by_segments & some_visible) | ((by_mask | by_segments) & some_hidden);
    }
    return found;
  }

  REGARD_SM90 uint32_t compare_segments(int32_t own_block, int32_t other_block) const {
    const auto fetch = [&](const Segments& segments, const Side& side, int32_t block) {
      return segments.blocks[int64_t{shared_.plan.batch} * ceil_div(side.max_length, block_tokens) + block];
    };
    const SegmentBlock own = fetch(params_.own_segments, own_side<T>(params_.problem), own_block);
    const SegmentBlock other = fetch(params_.other_segments, other_side<T>(params_.problem), other_block);
    const Band band = band_seen<T>(params_.problem);
    const int64_t least = int64_t{other.least_position} - own.greatest_position;
    const int64_t greatest = int64_t{other.greatest_position} - own.least_position;
    if (own.greatest_segment < other.least_segment || other.greatest_segment < own.least_segment ||
        greatest < -band.left || least > band.right) {
      return some_hidden;
    }
    const bool one_segment =
        own.least_segment == other.greatest_segment && own.greatest_segment == other.least_segment;
    return one_segment && band.contains(least) && band.contains(greatest) ? some_visible
                                                                          : some_visible | some_hidden;
  }

  // A step is published only once it is known whether it is its item's last. Tile -1 has no tokens.
  REGARD_SM90 void draft(int32_t head, int32_t tile, uint32_t flags) {
    const Plan& plan = shared_.plan;
    shared_.step_ring.acquire(steps_);
    if (lane() != 0) return;
    const int32_t begin = greater(tile, 0) * T.columns;
    const int32_t count = tile < 0 ? 0 : lesser(plan.other.length - begin, T.columns);
    const int64_t diagonal = int64_t{plan.own.begin} + plan.shift - begin;
    shared_.steps[steps_] = {
        .flags = flags,
        .batch = plan.batch,
        .head = head,
        .kv_head = plan.kv_head,
        .own = plan.own,
        .unit = plan.unit,
        .other = {begin, plan.other.first_row + begin, count},
        .diagonal = static_cast<float>(diagonal),
        .band = band_seen<T>(params_.problem).around(diagonal, {-T.rows(), T.columns}),
        .slope = T.general() && count > 0 ? slope_of(head) : 0,
    };
  }

  REGARD_SM90 float slope_of(int32_t head) const {
    const View& slopes = params_.problem.slopes;
    return slopes.given()
               ? slopes.load(slopes.offset(shared_.plan.batch, head)) * fast_reciprocal(params_.unit)
               : 0;
  }

  REGARD_SM90 void publish() { shared_.step_ring.full(steps_++).arrive(); }

  const Params& params_;
  Shared<T>& shared_;
  uint32_t steps_ = 0;
};

}  // namespace regard::hopper
