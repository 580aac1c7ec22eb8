// The latent kernel's scoring warpgroup, which runs q·k and the online softmax.
#pragma once

#include "backends/decode/latent/shared.cuh"
#include "backends/decode/loader.hpp"
#include "backends/decode/scores.hpp"
#include "semantics/softmax.hpp"

namespace regard::decode::latent {

template <class T>
class Scoring {
 public:
  REGARD_SM90 explicit Scoring(const Params& params) : params_(params) {}

  REGARD_SM90 void attend(const WorkItem& item, const Roles& roles) {
    const Problem& problem = params_.problem;
    const Scorer<Arch, T, tile_keys> scorer(params_, item, roles.kv_head,
                                            roles.first_row + first_row_of_warp());
    Queries queries;
    load_queries(queries, item, roles);
    const float descale = descale_of(problem.k_descale, item.batch, roles.kv_head);
    const float unit = descale * problem.scale;
    Totals totals;
    // Ping-pong with the summing warpgroups: a tile's p·v waits until the next tile's q·k has started, so
    // that it overlaps that tile's softmax. It does not wait if the next keys have not landed yet.
    bool owes_turn = false;
    for (Interval left = item.keys; !left.empty(); ++tile_) {
      shared().key_ring.wait(tile_);
      Step scores = dot_products(queries, owes_turn);
      const Interval keys = Stage<tiling>::take_tile(left);
      Exponents exponents{unit * log2_e, {-totals.of[0].max * log2_e, -totals.of[1].max * log2_e}};
      float2 rescale{1, 1};
      if (!scorer.only_scales(keys) || !maxima_hold(scores, unit, totals)) {
        scores.each([&](float& x, int, int) { x *= descale; });
        with_room(queries, [&] { scorer.score(scores, keys); });
        rescale = take_off_maxima(scores, totals);
        exponents = {log2_e, {0, 0}};
      }
      weigh(scores, exponents, rescale, totals);
      owes_turn = !left.empty() && sm90::any_lane(shared().key_ring.ready(tile_ + 1));
      if (!owes_turn) shared().may_sum[tile_ % stages].arrive();
    }
    for (RowStats& row : totals.of) row.sum = sm90::row_sum(row.sum);
    if (sm90::lane_column() == 0) shared().totals[row_pair()] = bits_as<float4>(totals);
    shared().totals_ring.full(item_++).arrive();
  }

 private:
  using Math = gpu::Math<Arch>;
  using Step = Scores<Arch, tile_keys>;
  static constexpr int panel_slices = sm90::panel_columns / 16;
  // How many slices of 16 columns of the queries stay in registers. The other five are in shared memory.
  static constexpr int held_slices = last_panel * panel_slices - 1;
  using Queries = sm90::PackedFragment<T, 16 * held_slices>;

  // A weight is 2 to the power of `x * factor + offset[row]`.
  struct Exponents {
    float factor;
    float offset[2];
  };

  REGARD_SM90 static void group_barrier() { sm90::meet_in_group<0>(0); }

  // Runs a rare path with 32 of the queries' registers saved in local memory. If ptxas had to spill them for
  // that path by itself, it would do so at every tile.
  template <class Action>
  REGARD_SM90 static void with_room(Queries& queries, Action action) {
    constexpr int lent = 32;
    volatile uint32_t saved[lent];
    unrolled<lent>([&](int n) { saved[n] = queries.pair[n]; });
    action();
    unrolled<lent>([&](int n) { queries.pair[n] = saved[n]; });
  }

  // Each warp reads its rows in chunks of 16 bytes. Every panel passes through `query_panel`, from which
  // ldmatrix reads it in wgmma's layout, and the last panel stays there.
  REGARD_SM90 void load_queries(Queries& queries, const WorkItem& item, const Roles& roles) const {
    constexpr int chunk_columns = Elements<T>::count;
    constexpr int lanes_per_row = sm90::panel_columns / chunk_columns;
    constexpr int rows_at_once = sm90::warp_size / lanes_per_row;
    constexpr int rounds = sm90::warp_rows / rows_at_once;
    const Problem& problem = params_.problem;
    const int first_row = first_row_of_warp() + Arch::lane() / lanes_per_row;
    const int first_column = Arch::lane() % lanes_per_row * chunk_columns;
    arch::Chunk chunks[Tile::panels][rounds];
    unrolled<rounds>([&](int round) {
      const T* row = problem.q.at<T>(roles.query_offset(params_, item, first_row + round * rows_at_once));
      unrolled<Tile::panels>([&](int panel) {
        const int column = panel * sm90::panel_columns + first_column;
        chunks[panel][round] =
            column < problem.dim ? *reinterpret_cast<const arch::Chunk*>(row + column) : arch::Chunk{};
      });
    });
    constexpr arch::SharedMatrix<sm90::group_rows, sm90::panel_columns> place{offsetof(Shared, query_panel)};
    shared().totals_ring.acquire(item_);
    unrolled<Tile::panels>([&](int panel) {
      __syncwarp();
      unrolled<rounds>([&](int round) {
        const int row = first_row + round * rows_at_once;
        Arch::store_shared(place.at(row, first_column), chunks[panel][round]);
        const int half = (panel * sm90::panel_columns + first_column - 16 * held_slices) / chunk_columns;
        if (panel == last_panel - 1 && half >= 0)
          shared().query_slice.halves[half][row] = chunks[panel][round];
      });
      __syncwarp();
      unrolled<panel_slices>([&](int slice) {
        if (const int n = panel * panel_slices + slice; n < held_slices)
          shared().query_panel.read(first_row_of_warp(), 16 * slice, queries.pair + 4 * n);
      });
    });
    sm90::fence_async_proxy();
    group_barrier();
  }

  REGARD_SM90 Step dot_products(Queries& queries, bool owes_turn) const {
    using Product = sm90::Wgmma<tile_keys>;
    const auto keys = shared().tile(tile_).operand<Depth::columns>();
    const auto query_panel = shared().query_panel.operand<Depth::columns>();
    sm90::Fragment<tile_keys> products;
    sm90::fence_async_proxy();
    sm90::fence_products();
    unrolled<panel_slices>([&](int slice) {
      Product::from_shared<T, 0, 0>(products, query_panel.descriptor(slice),
                                    keys.descriptor(last_panel * panel_slices + slice), slice > 0);
    });
    Product::from_shared<T, 0, 0>(products, shared().query_slice.descriptor(), keys.descriptor(held_slices),
                                  1);
    unrolled<held_slices>([&](int slice) { sm90::start_slice(products, queries, keys, slice); });
    sm90::commit_products();
    if (owes_turn) shared().may_sum[(tile_ - 1) % stages].arrive();
    sm90::wait_for_products<0>(products);
    Step scores;
    products.each(
        [&](float x, int i) { scores.fragment[i / 8].at[sm90::half_of(i)][i / 4 % 2 * 2 + i % 2] = x; });
    return scores;
  }

  // The test for lazy rescaling: whether no score, which is a product times `unit`, exceeds its row's maximum
  // by more than the slack. The maximum must also be small enough to be subtracted within one multiply-add.
  REGARD_SM90 bool maxima_hold(Step& products, float unit, const Totals& totals) const {
    constexpr float largest = 64;
    const float slack = params_.outputs.max_scores.given() ? 0 : 5;
    float top[2] = {-infinity, -infinity};
    products.each([&](float x, int r, int) { top[r] = fmaxf(top[r], x); });
    const auto holds = [&](int r) {
      return (fmaf(top[r], unit, -totals.of[r].max) <= slack) & (fabsf(totals.of[r].max) < largest);
    };
    return !sm90::any_lane(!(holds(0) & holds(1) & (unit > 0)));
  }

  // Updates each row's maximum and subtracts it from the scores. Returns the factors for the earlier sums.
  REGARD_SM90 static float2 take_off_maxima(Step& scores, Totals& totals) {
    float max[2] = {totals.of[0].max, totals.of[1].max};
    scores.each([&](float x, int r, int) { max[r] = fmaxf(max[r], x); });
    float rescale[2];
    unrolled<2>([&](int r) {
      max[r] = sm90::row_max(max[r]);
      rescale[r] = weight_of<Math>(totals.of[r].max, max[r]);
      totals.of[r] = {max[r], totals.of[r].sum * rescale[r]};
    });
    scores.each([&](float& x, int r, int) { x -= max[r] == -infinity ? 0 : max[r]; });
    return {rescale[0], rescale[1]};
  }

  // Makes the weights, and writes them over the tile's last panel for the summing warpgroups. Each lane adds
  // only its own weights to `totals`; the lanes' sums are joined at the end of the item.
  REGARD_SM90 void weigh(Step& scores, Exponents exponents, float2 rescale, Totals& totals) const {
    if (sm90::lane_column() == 0) shared().rescales[tile_ % stages][row_pair()] = rescale;
    scores.each([&](float& x, int r, int) {
      totals.of[r].sum += x = Arch::exp2(fmaf(x, exponents.factor, exponents.offset[r]));
    });
    group_barrier();  // no warp's product still reads the last panel
    Tile& tile = shared().tiles[tile_ % stages];
    unrolled<panel_slices>([&](int slice) {
      tile.write(first_row_of_warp(), tiling.dim_v() + 16 * slice,
                 Arch::to_left<T>(scores.fragment[slice]).word);
    });
    sm90::fence_async_proxy();
    shared().weighed[tile_ % stages].arrive();
  }

  const Params& params_;
  uint32_t tile_ = 0;
  uint32_t item_ = 0;
};

}  // namespace regard::decode::latent
