// The scheduler warp. It claims items and turns each into steps, one for every tile of the other side that is
// not wholly hidden. It resolves item ids, lengths and offsets, so that the other warps see only steps.
#pragma once

#include "backends/hopper/order.cuh"
#include "backends/hopper/step_queue.cuh"
#include "semantics/drafts.hpp"

namespace regard::hopper {

template <Tiling T>
class Scheduler {
 public:
  REGARD_SM90 Scheduler(const Params& params, StepQueue<T.groups>& shared)
      : params_(params), shared_(shared) {}

  REGARD_SM90 void run() {
    ItemOrder<T> order(params_);
    Item item{};
    for (int32_t item_id = order.first_id(); order.find(item_id, item);) {
      const Interval tiles = plan(item);
      // Claiming the next item is an atomic with a long latency, so a short item starts it early. A long item
      // claims late, since work that is claimed long before it can start spoils the load balance.
      const bool early = tiles.size() * params_.schedule.heads_per_set.value() <= step_stages;
      if (early) item_id = order.claim_id(item_id);
      if (T.takes_blocks() && params_.problem.blocks.given()) [[unlikely]] {
        walk_lists();
      } else {
        walk(tiles);
      }
      if (!early) item_id = order.claim_id(item_id);
      item_id = uniform(item_id);
    }
    shared_.step_ring.acquire(steps_);
    shared_.steps[steps_].flags = StepFlags::stop_bit;
    shared_.step_ring.full(steps_).arrive();
    order.finish();
  }

 private:
  // The other tokens that any of a warpgroup's rows sees, and those that all of them see.
  struct Reach {
    Interval any, all;
  };

  // The fields of a step that one lane prepares before its turn to write them.
  struct Draft {
    int32_t head, tile, block_mask;
    Interval band;
    float diagonal, slope;
  };

  using Plan = ItemPlan<T.groups>;

  // Fills in the item's plan, and returns the other side's tiles that it touches. Lane g plans for group g.
  REGARD_SM90 Interval plan(Item item) {
    const Problem& problem = params_.problem;
    const Sequence sequence = sequence_of(problem, item.batch);
    const Span own = T.owns_queries() ? sequence.queries : sequence.keys;
    const Span other = T.owns_queries() ? sequence.keys : sequence.queries;
    const int32_t tile_tokens = T.groups * group_tokens<T>(params_);
    const int32_t begin = item.tile * tile_tokens;
    const int group = lane();
    Plan& plan = shared_.plan;
    __syncwarp();
    plan.batch = item.batch;
    plan.kv_head = item.head_set / params_.schedule.head_sets_per_kv_head;
    plan.first_head =
        item.head_set *
        (T.owns_queries() ? params_.schedule.packed_heads : params_.schedule.heads_per_set).value();
    plan.own = {begin, own.first_row + begin, lesser(own.length - begin, tile_tokens)};
    if constexpr (T.job == Job::forward) {
      plan.buffer = item.parts > 1 ? item.first_buffer + item.part * own.length + begin : -1;
    } else {
      plan.head_set = item.head_set;
    }
    plan.shift = T.owns_queries() ? sequence.shift : -sequence.shift;
    plan.other_first_row = other.first_row;
    plan.other_length = other.length;
    __syncwarp();
    const int32_t first_draft =
        takes_drafts<T> ? DraftTree(problem, item.batch, sequence).cache().end : INT32_MAX;
    Reach reach = problem.segmented() ? reach_by_segments(group) : reach_by_position(group);
    reach.all.end = lesser(reach.all.end, first_draft);
    const Interval touched = reach.any.tiles_touched(T.columns);
    // A warpgroup with rows past the sequence's end must mask them, except in forward, where rows never mix.
    bool whole = T.job == Job::forward || plan.own.count >= (group + 1) * group_rows;
    if constexpr (descales_by_unit<T>) whole &= plan_unit();
    if (group < T.groups)
      plan.tiles[group] = {touched, whole ? reach.all.tiles_covered(T.columns) : Interval{}};
    __syncwarp();
    return part_of(hull(touched), item);
  }

  // Folds k's descale into the scores' unit if that is safe, and returns whether it was.
  REGARD_SM90 bool plan_unit() {
    Plan& plan = shared_.plan;
    const float descale = descale_of(params_.problem.k_descale, plan.batch, plan.kv_head);
    const bool fits = descale > 0x1p-40F && descale < 0x1p40F;
    plan.unit = params_.units.last * (fits ? descale : 1);
    return fits;
  }

  // With split-KV, the item's share of the tiles.
  REGARD_SM90 static Interval part_of(Interval tiles, const Item& item) {
    if (T.job != Job::forward || item.parts == 1 || tiles.empty()) return tiles;
    const auto start = [&](uint32_t part) {
      return tiles.begin + static_cast<int32_t>(static_cast<uint32_t>(tiles.size()) * part / item.parts);
    };
    return {start(item.part), start(item.part + 1)};
  }

  // The smallest interval that holds every lane's.
  REGARD_SM90 static Interval hull(Interval mine) {
    return {__reduce_min_sync(all_lanes, mine.empty() ? INT32_MAX : mine.begin),
            __reduce_max_sync(all_lanes, mine.empty() ? 0 : mine.end)};
  }

  REGARD_SM90 Reach reach_by_position(int group) const {
    const Plan& plan = shared_.plan;
    const auto [begin, row, count] = plan.own.of_group(group, group_tokens<T>(params_));
    if (count == 0) return {};
    const BandMask band_mask{band_seen<T>(params_.problem), plan.shift, plan.other_length};
    return {band_mask.of_any({begin, begin + count}), band_mask.of_all({begin, begin + count})};
  }

  REGARD_SM90 Reach reach_by_segments(int group) const {
    const Plan& plan = shared_.plan;
    const int32_t tokens = group_tokens<T>(params_);
    Interval sees[T.groups][2];
    unrolled<2 * T.groups>([&](int part) {
      const int in_group = lesser(part % 2 * warp_size + lane(), tokens - 1);
      const int row = lesser(part / 2 * tokens + in_group, plan.own.count - 1);
      sees[part / 2][part % 2] = own_token<T>(params_, plan.batch, plan.own.begin + row).sees;
    });
    Reach reach{};
    unrolled<T.groups>([&](int each) {
      const auto [a, b] = sees[each];
      const Interval any = hull(a.empty()   ? b
                                : b.empty() ? a
                                            : Interval{lesser(a.begin, b.begin), greater(a.end, b.end)});
      const Interval all{__reduce_max_sync(all_lanes, (a & b).begin),
                         __reduce_min_sync(all_lanes, (a & b).end)};
      if (each == group && group * tokens < plan.own.count) reach = {any, all};
    });
    return reach;
  }

  // Publishes the item's steps. Tiles go from last to first, so that causal forward starts at the diagonal,
  // where the largest score usually is. The heads of a set are the inner loop. Each lane prepares one of 32
  // steps.
  REGARD_SM90 void walk(Interval tiles) {
    const Divisor heads = T.owns_queries() ? Divisor() : params_.schedule.heads_per_set;
    const int32_t pairs = tiles.size() * heads.value();
    const int32_t skipped = skipped_tiles(tiles);
    uint32_t opening = StepFlags::first_bit;
    for (int32_t first = 0; first < pairs; first += warp_size) {
      const int32_t pair = first + lane();
      const int32_t back = pair / heads + skipped;
      const int32_t tile = tiles.end - 1 - back + (back >= tiles.size() ? tiles.size() : 0);
      const int32_t head = shared_.plan.first_head + pair % heads;
      offer(head, tile, pair < pairs ? classify(head, tile) : 0, -1, opening);
    }
    end_item(opening);
  }

  // As `walk`, but over the blocks that a block-sparse mask lists, one head after another.
  REGARD_SM90 void walk_lists() {
    constexpr int tiles_per_block = sparse_block_tokens / T.columns;
    const gpu::BlockLists& lists = block_lists<T>(params_);
    const int32_t end_head = shared_.plan.first_head + params_.schedule.heads_per_set.value();
    uint32_t opening = StepFlags::first_bit;
    for (int32_t head = shared_.plan.first_head; head < end_head; ++head) {
      const Interval row = *lists.row(shared_.plan.batch, head, shared_.plan.own.begin / sparse_block_tokens);
      for (int32_t left = row.size() * tiles_per_block; left > 0; left -= warp_size) {
        const int32_t place = greater(left - 1 - lane(), 0);
        const auto [block, mask] = lists.entries[row.begin + place / tiles_per_block];
        const int32_t tile = block * tiles_per_block + place % tiles_per_block;
        uint32_t flags = lane() < left ? classify(head, tile) : 0;
        if (mask >= 0) flags = narrow_to_block_mask(flags, lists.masks[mask], tile);
        offer(head, tile, flags, mask, opening);
      }
    }
    end_item(opening);
  }

  // Queues a step for each lane whose `flags` are not 0, in lane order. `opening` holds the flag for the
  // item's first step until that step is written, and is 0 afterwards.
  REGARD_SM90 void offer(int32_t head, int32_t tile, uint32_t flags, int32_t block_mask, uint32_t& opening) {
    const Draft draft =
        describe(flags != 0 ? head : shared_.plan.first_head, flags != 0 ? tile : 0, block_mask);
    for (uint32_t left = __ballot_sync(all_lanes, flags != 0); left != 0; left &= left - 1) {
      if (opening == 0) publish();
      write(draft, flags | opening, shared_.plan.other_length, (left & -left) == 1U << lane());
      opening = 0;
    }
  }

  REGARD_SM90 void end_item(uint32_t opening) {
    // An item that sees nothing still has results to write.
    if (opening != 0) write({shared_.plan.first_head, 0, -1}, opening, 0, lane() == 0);
    __syncwarp();
    if (lane() == 0) shared_.steps[steps_].flags |= StepFlags::last_bit;
    publish();
  }

  // In a fused kernel, how many tiles into its walk an item starts; it wraps round for those. Items that add
  // to the same tiles of dq would otherwise reach them too far apart in time for L2 to hold them. So the
  // start is set by a clock that all blocks roughly share: their count of steps. The order thus varies from
  // run to run.
  REGARD_SM90 int32_t skipped_tiles(Interval tiles) const {
    if (!T.fused() || tiles.empty()) return 0;
    const uint32_t clock = static_cast<int32_t>(steps_ & INT32_MAX) / params_.schedule.heads_per_set;
    return static_cast<int32_t>((clock + tiles.end) % lesser(params_.schedule.period, tiles.size()));
  }

  // A step's visible and masked flags for every warpgroup. With none set, the tile is skipped.
  REGARD_SM90 uint32_t classify(int32_t head, int32_t tile) const {
    const Plan& plan = shared_.plan;
    uint32_t flags = 0;
    unrolled<T.groups>([&](int group) {
      const auto [touched, covered] = plan.tiles[group];
      if (touched.contains(tile))
        flags |= StepFlags::visible_bit(group) | (covered.contains(tile) ? 0 : StepFlags::masked_bit(group));
    });
    return T.takes_masks() && params_.visibility.has_blocks() ? narrow_to_masks(flags, head, tile) : flags;
  }

  REGARD_SM90 uint32_t narrow_to_masks(uint32_t flags, int32_t head, int32_t tile) const {
#pragma unroll 1
    for (int group = 0; group < T.groups; ++group) {
      if ((flags & StepFlags::visible_bit(group)) != 0)
        flags = narrow(flags, group, survey(head, shared_.plan.own.begin / block_tokens + group, tile));
    }
    return flags;
  }

  // Corrects a warpgroup's flags by `found`, which says whether a mask shows any and hides any of its tile.
  REGARD_SM90 static uint32_t narrow(uint32_t flags, int group, uint32_t found) {
    if ((found & gpu::some_visible) == 0 || (flags & StepFlags::visible_bit(group)) == 0)
      return flags & ~(StepFlags::visible_bit(group) | StepFlags::masked_bit(group));
    return (found & gpu::some_hidden) != 0 ? flags | StepFlags::masked_bit(group) : flags;
  }

  REGARD_SM90 uint32_t narrow_to_block_mask(uint32_t flags, const gpu::PackedBlockMask& mask,
                                            int32_t tile) const {
    const auto* quarters = mask.quarters + row_in_block<T>(shared_.plan.own) / group_rows;
    const int first = tile * T.columns / block_tokens % 2;
    const int last = T.columns > block_tokens ? 1 : first;
    unrolled<lesser(T.groups, 2)>(
        [&](int group) { flags = narrow(flags, group, quarters[group][first] | quarters[group][last]); });
    return flags;
  }

  // Whether the mask and the segments show any, and hide any, of a tile from one block of 64 own tokens.
  REGARD_SM90 uint32_t survey(int32_t head, int32_t own_block, int32_t tile) const {
    const Plan& plan = shared_.plan;
    const int32_t begin = tile * T.columns;
    const Interval blocks =
        Interval{begin, begin + lesser(T.columns, plan.other_length - begin)}.tiles_touched(block_tokens);
    uint32_t found = 0;
#pragma unroll 1
    for (int32_t block = blocks.begin; block < blocks.end; ++block) {
      found |=
          params_.visibility.survey(params_.problem, plan.batch, head, T.owns_queries() ? own_block : block,
                                    T.owns_queries() ? block : own_block);
    }
    return found;
  }

  REGARD_SM90 Draft describe(int32_t head, int32_t tile, int32_t block_mask) const {
    const Plan& plan = shared_.plan;
    const int64_t diagonal = int64_t{plan.own.begin} + plan.shift - tile * T.columns;
    return {head,
            tile,
            block_mask,
            band_seen<T>(params_.problem).around(diagonal, {-T.rows(), T.columns}),
            T.plain() ? 0 : static_cast<float>(diagonal),
            T.plain() ? 0 : slope_of(head)};
  }

  // Writes a step, from the lane for which `mine` is true. It is published later, once `last_bit` is known.
  REGARD_SM90 void write(const Draft& draft, uint32_t flags, int32_t length, bool mine) {
    const Plan& plan = shared_.plan;
    Step& step = shared_.steps[steps_];
    shared_.step_ring.acquire(steps_);
    if (lane() < sizeof(ItemFields) / sizeof(int32_t))
      reinterpret_cast<int32_t*>(&step)[lane()] = reinterpret_cast<const int32_t*>(&plan)[lane()];
    if (!mine) return;
    const int32_t begin = draft.tile * T.columns;
    step.flags = flags;
    step.head = draft.head;
    step.other = {begin, plan.other_first_row + begin, lesser(length - begin, T.columns)};
    step.block_mask = draft.block_mask;
    step.band = draft.band;
    step.diagonal = draft.diagonal;
    (descales_by_unit<T> ? step.unit : step.slope) = descales_by_unit<T> ? plan.unit : draft.slope;
  }

  REGARD_SM90 float slope_of(int32_t head) const {
    const View& slopes = params_.problem.slopes;
    return slopes.given()
               ? slopes.load(slopes.offset(shared_.plan.batch, head)) * fast_reciprocal(params_.units.last)
               : 0;
  }

  REGARD_SM90 void publish() { shared_.step_ring.full(steps_++).arrive(); }

  const Params& params_;
  StepQueue<T.groups>& shared_;
  uint32_t steps_ = 0;
};

}  // namespace regard::hopper
