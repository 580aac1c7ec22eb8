// The latent kernel's two summing warpgroups. They load the keys, and each runs p·v for half of out.
#pragma once

#include "backends/decode/latent/key_loader.cuh"
#include "backends/gpu/partial.hpp"

namespace regard::decode::latent {

template <class T>
class Summing {
 public:
  REGARD_SM90 explicit Summing(const MappedParams& mapped) : mapped_(mapped), params_(mapped.params) {}

  // Runs one item. It never waits for keys to land, since a tile's weights are written only after they have.
  REGARD_SM90 void attend(const WorkItem& item, const Roles& roles) {
    KeyLoader<T> loader(mapped_, item, roles.kv_head);
    const bool widens = params_.problem.has_e4m3_cache();
    const uint32_t end = tile_ + params_.schedule.tile_keys().units_in(item.keys.size());
    constexpr uint32_t scored_ahead = stages - 1;
    REGARD_NO_UNROLL
    for (uint32_t n = tile_; n != tile_ + stages; ++n) {
      loader.copy_next(n);
      if (widens && n - tile_ < lesser(end - tile_, scored_ahead)) loader.widen(n);
    }
    Sums sums;
    sums.clear();
    for (; tile_ != end; ++tile_) {
      start_sums(sums);
      if (widens && end - tile_ > scored_ahead) loader.widen(tile_ + scored_ahead);
      sm90::wait_for_products<0>(sums);
      shared().key_ring.release(tile_);
      loader.copy_next(tile_ + stages);
    }
    shared().totals_ring.wait(item_);
    const auto totals = bits_as<Totals>(shared().totals[row_pair()]);
    shared().totals_ring.release(item_++);
    finish(item, roles, sums, totals);
  }

 private:
  static constexpr int columns = tiling.dim_v() / 2;
  using Sums = sm90::Fragment<columns>;

  REGARD_SM90 static int first_column() { return sm90::uniform(Arch::wave() / sm90::group_warps) * columns; }

  REGARD_SM90 void start_sums(Sums& sums) const {
    const uint32_t stage = tile_ % stages;
    shared().weighed[stage].wait(tile_ / stages);
    const float2 rescale = shared().rescales[stage][row_pair()];
    if (sm90::any_lane(rescale.x != 1 || rescale.y != 1))
      sums.each([&](float& x, int i) { x *= sm90::half_of(i) == 0 ? rescale.x : rescale.y; });
    const Tile& tile = shared().tile(tile_);
    const auto weights = tile.operand<Depth::columns>(last_panel);
    const auto values = tile.operand<Depth::rows>(first_column() / sm90::panel_columns);
    sums.pin();
    shared().may_sum[stage].wait(tile_ / stages);
    sm90::fence_products();
    unrolled<tile_keys / 16>([&](int slice) {
      sm90::Wgmma<columns>::from_shared<T, 0, 1>(sums, weights.descriptor(slice), values.descriptor(slice),
                                                 1);
    });
    sm90::commit_products();
  }

  REGARD_SM90 void finish(const WorkItem& item, const Roles& roles, const Sums& sums,
                          const Totals& totals) const {
    const Problem& problem = params_.problem;
    const gpu::Parts& parts = params_.parts;
    const float descale = descale_of(problem.v_descale, item.batch, roles.kv_head);
    const int column = first_column();
    unrolled<2>([&](int r) {
      const int in_tile = first_row_of_warp() + sm90::lane_row(r);
      const int32_t row = roles.first_row + lesser(in_tile, roles.rows - 1);
      const int present = in_tile < roles.rows ? problem.dim_v - column : 0;
      const bool writes_stats = column == 0 && in_tile < roles.rows && sm90::lane_column() == 0;
      if (item.parts > 1) {
        const int64_t index = parts.index(item.first_buffer + item.part, roles.kv_head, row);
        sm90::store_row(sums, r, descale, parts.outs + index * problem.dim_v + column, present);
        if (writes_stats) parts.stats[index] = totals.of[r];
        return;
      }
      const auto [head, query] = parts.row_of(roles.kv_head, row);
      const int32_t token = item.sequence.queries.first_row + item.queries.begin + query;
      const FinishedRow<float> finished = gpu::finish_with_sink<Arch>(totals.of[r], problem.sinks, head);
      const View& out = params_.outputs.out;
      sm90::store_row(sums, r, finished.factor * descale,
                      out.at<T>(out.offset(item.batch, head, token)) + column, present);
      if (writes_stats) gpu::write_row_results<Arch>(params_.outputs, finished, item.batch, head, token);
    });
  }

  const MappedParams& mapped_;
  const Params& params_;
  uint32_t tile_ = 0;
  uint32_t item_ = 0;
};

}  // namespace regard::decode::latent
