// Latent attention on sm_90's warpgroups: 64 rows against a cache whose values are its keys' first columns.
//
// 64 rows of 512 sums fill half of a multiprocessor's registers, so each of two warpgroups has half of the
// columns. One of them also loads the keys. The other makes the weights, and hands them over.
#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/sm90/barrier.cuh"
#include "arch/cuda/sm90/prefetch.cuh"
#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/decode/items.hpp"
#include "backends/decode/queries.hpp"
#include "backends/decode/scores.hpp"
#include "backends/gpu/partial.hpp"

namespace regard::decode {

template <class T>
class AttendLatent {
 public:
  using Params = decode::Params;
  static constexpr Tiling tiling = latent_tiling;
  static constexpr int waves = tiling.waves();
  static constexpr int resident_blocks = 1;

  REGARD_SM90 static void run(const Params& params, int64_t block) {
    if (Arch::thread() == 0) {
      shared().key_ring.init(sm90::group_warps, waves);
      shared().handover_ring.init(sm90::group_warps, sm90::group_warps);
    }
    Arch::barrier();
    AttendLatent self(params);
    for_each_item<Arch, tiling>(params, block, [&](const WorkItem& item, const Roles& roles) {
      self.out_.clear();
      if (sm90::uniform(Arch::wave()) < sm90::group_warps) {
        self.finish<1>(item, roles, self.load_and_follow(item, roles));
      } else {
        self.finish<0>(item, roles, self.lead(item, roles));
      }
    });
  }

 private:
  using Arch = cuda::Arch;
  using Math = gpu::Math<Arch>;
  using Roles = WaveRoles<tiling>;
  using Depth = sm90::Depth;
  static constexpr int keys = tiling.tile_keys();
  static constexpr int columns = tiling.dim_v() / 2;
  static constexpr int stages = 2;
  using Tile = sm90::SharedTile<keys, tiling.dim>;

  // Of a lane's two rows. A lane of each warpgroup has the same ones.
  struct alignas(16) Totals {
    RowStats of[2] = {{-infinity, 0}, {-infinity, 0}};
  };
  struct Weights {
    sm90::PackedFragment<T, keys> packed;
    float2 rescale;  // for the sums so far
  };

  struct Shared {
    Tile queries;
    uint4 weights[keys / 16][sm90::group_threads];  // after an item's last tile, its `Totals`
    float2 rescale[sm90::group_threads];
    sm90::Ring<stages> key_ring;  // an item's queries arrive with its first keys
    sm90::Ring<1> handover_ring;
    Tile tiles[stages];
  };
  static_assert(sizeof(Shared) == tiling.shared_bytes(stages) && sizeof(Tile) == Stage<tiling>::bytes);

  REGARD_SM90 static Shared& shared() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return *reinterpret_cast<Shared*>(memory);
  }
  REGARD_SM90 static int member() { return Arch::thread() % sm90::group_threads; }
  REGARD_SM90 static int first_row() { return Arch::wave() % sm90::group_warps * sm90::warp_rows; }

  REGARD_SM90 explicit AttendLatent(const Params& params) : params_(params) {}

  REGARD_SM90 Totals lead(const WorkItem& item, const Roles& roles) {
    const Scorer<Arch, T, keys> scorer(params_, item, roles.kv_head, roles.first_row + first_row());
    Totals totals;
    for (Interval left = item.keys; !left.empty(); ++tile_) {
      shared().key_ring.wait(tile_);
      sm90::fence_async_proxy();
      Scores<Arch, keys> scores = dot_products();
      scorer.score(scores, Stage<tiling>::take_tile(left));
      Weights weights = weigh(scores, totals);
      hand_over([&] {
        sm90::unrolled<keys / 16>([&](int n) {
          const uint32_t* pair = weights.packed.pair + 4 * n;
          shared().weights[n][member()] = {pair[0], pair[1], pair[2], pair[3]};
        });
        shared().rescale[member()] = weights.rescale;
      });
      accumulate<0>(weights);
    }
    for (RowStats& row : totals.of) row.sum = sm90::row_sum(row.sum);
    hand_over([&] { shared().weights[0][member()] = bits_as<uint4>(totals); });
    return totals;
  }

  // A tile's weights show that its keys have landed.
  REGARD_SM90 Totals load_and_follow(const WorkItem& item, const Roles& roles) {
    Loader<Arch, tiling> loader(params_, item, roles.kv_head);
    const uint32_t end = tile_ + params_.schedule.tile_keys.units_in(item.keys.size());
    uint32_t loaded = tile_;
    const auto load_ahead = [&] {
      REGARD_NO_UNROLL
      for (; loaded != end && loaded != tile_ + stages; ++loaded) {
        shared().key_ring.acquire(loaded);
        loader.copy_next(Stage<tiling>(loaded % stages));
        shared().key_ring.full(loaded).arrive_after_copies();
      }
      // With only two stages, a load has too little time to come from memory.
      if (const void* key = loader.next_key()) sm90::prefetch_to_l2(key, params_.problem.dim * sizeof(T));
      __syncwarp();
    };
    if (tile_ != end) StagedQueries<Arch, tiling>::copy(params_, item, roles, {0});
    for (; tile_ != end; ++tile_) {
      load_ahead();
      Weights weights;
      take_over([&] {
        sm90::unrolled<keys / 16>([&](int n) {
          const uint4 four = shared().weights[n][member()];
          uint32_t* pair = weights.packed.pair + 4 * n;
          pair[0] = four.x, pair[1] = four.y, pair[2] = four.z, pair[3] = four.w;
        });
        weights.rescale = shared().rescale[member()];
      });
      accumulate<1>(weights);
    }
    Totals totals;
    take_over([&] { totals = bits_as<Totals>(shared().weights[0][member()]); });
    return totals;
  }

  template <class Write>
  REGARD_SM90 void hand_over(Write write) {
    shared().handover_ring.acquire(handover_);
    write();
    shared().handover_ring.full(handover_++).arrive();
  }

  template <class Read>
  REGARD_SM90 void take_over(Read read) {
    shared().handover_ring.wait(handover_);
    read();
    shared().handover_ring.release(handover_++);
  }

  REGARD_SM90 const Tile& tile() const { return shared().tiles[sm90::uniform(tile_ % stages)]; }

  REGARD_SM90 Scores<Arch, keys> dot_products() const {
    sm90::Fragment<keys> products;
    sm90::start_product<T, tiling.dim>(products, shared().queries.template operand<Depth::columns>(),
                                       tile().template operand<Depth::columns>());
    sm90::wait_for_products<0>(products);
    Scores<Arch, keys> scores;
    products.each(
        [&](float x, int i) { scores.fragment[i / 8].at[sm90::half_of(i)][i / 4 % 2 * 2 + i % 2] = x; });
    return scores;
  }

  // The sums in `totals` are the lane's own.
  REGARD_SM90 static Weights weigh(Scores<Arch, keys>& scores, Totals& totals) {
    float max[2] = {totals.of[0].max, totals.of[1].max};
    scores.each([&](float x, int r, int) { max[r] = fmaxf(max[r], x); });
    float rescale[2];
    sm90::unrolled<2>([&](int r) {
      max[r] = sm90::row_max(max[r]);
      rescale[r] = weight_of<Math>(totals.of[r].max, max[r]);
      totals.of[r] = {max[r], totals.of[r].sum * rescale[r]};
    });
    scores.each([&](float& x, int r, int) { totals.of[r].sum += x = weight_of<Math>(x, max[r]); });
    Weights weights{.rescale = {rescale[0], rescale[1]}};
    sm90::unrolled<keys / 16>([&](int n) {
      const Arch::Left left = Arch::to_left<T>(scores.fragment[n]);
      sm90::unrolled<4>([&](int k) { weights.packed.pair[4 * n + k] = left.word[k]; });
    });
    return weights;
  }

  template <int Half>
  REGARD_SM90 void accumulate(Weights& weights) {
    const float2 rescale = weights.rescale;
    if (sm90::any_lane(rescale.x != 1 || rescale.y != 1))
      out_.each([&](float& x, int i) { x *= sm90::half_of(i) == 0 ? rescale.x : rescale.y; });
    const auto values = tile().template operand<Depth::rows>(Half * columns / sm90::panel_columns);
    sm90::pin_all(out_, weights.packed);
    sm90::fence_products();
    sm90::unrolled<keys / 16>([&](int slice) { sm90::start_slice(out_, weights.packed, values, slice); });
    sm90::commit_products();
    sm90::wait_for_products<0>(out_, weights.packed);
    shared().key_ring.release(tile_);
  }

  template <int Half>
  REGARD_SM90 void finish(const WorkItem& item, const Roles& roles, const Totals& totals) const {
    const int32_t dim = params_.problem.dim_v;
    const gpu::Parts& parts = params_.parts;
    sm90::unrolled<2>([&](int r) {
      const int in_tile = first_row() + sm90::lane_row(r);
      const int32_t row = roles.first_row + lesser(in_tile, roles.rows - 1);
      const int present = in_tile < roles.rows ? dim - Half * columns : 0;
      const bool writes_stats = Half == 0 && in_tile < roles.rows && sm90::lane_column() == 0;
      if (item.parts > 1) {
        const int64_t index = parts.index(item.first_buffer + item.part, roles.kv_head, row);
        sm90::store_row(out_, r, 1, parts.outs + index * dim + Half * columns, present);
        if (writes_stats) parts.stats[index] = totals.of[r];
        return;
      }
      const auto [head, query] = parts.row_of(roles.kv_head, row);
      const int32_t token = item.sequence.queries.first_row + item.queries.begin + query;
      const FinishedRow<float> finished =
          gpu::finish_with_sink<Arch>(totals.of[r], params_.problem.sinks, head);
      const View& out = params_.outputs.out;
      sm90::store_row(out_, r, finished.factor,
                      out.at<T>(out.offset(item.batch, head, token)) + Half * columns, present);
      if (writes_stats) gpu::write_row_results<Arch>(params_.outputs, finished, item.batch, head, token);
    });
  }

  const Params& params_;
  // How often the block has used each ring.
  uint32_t tile_ = 0;
  uint32_t handover_ = 0;
  sm90::Fragment<columns> out_;
};

}  // namespace regard::decode
