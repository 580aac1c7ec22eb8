// Computes dq in the blocks that own keys, as FlashAttention-2 does. That takes five products where a
// separate dq kernel makes it seven, but the blocks add their shares atomically, in no fixed order. They add
// to float32 sums in the workspace, which `WriteDq` then scales and rounds.
#pragma once

#include "backends/tile/block.hpp"

namespace regard::tile {

// Calls visit(element, its address in the workspace, its fragment's first column) for a tile that begins at
// the region's first query and column. The sums are stored in the order in which lanes hold them, so a wave's
// accesses coalesce. `columns` is `DqSums::columns`, passed separately so that it can be a compile-time
// constant.
template <class Arch, int Rows, int Columns, class Visit>
REGARD_DEVICE void for_each_dq_sum(const Params& params, const Region& queries, int32_t columns,
                                   Tile<Arch, Rows, Columns>& tile, Visit visit) {
  using Layout = typename Arch::Layout;
  const DqSums& sums = params.dq_sums;
  const int64_t first_tile =
      params.problem.queries.packed()
          ? queries.head * sums.tiles + queries.span.first_row / DqSums::rows + queries.batch
          : (int64_t{queries.batch} * params.problem.heads + queries.head) * sums.tiles;
  float* first = sums.data + (first_tile * DqSums::rows + queries.first_token) * columns +
                 queries.first_column * side + Arch::lane();
  tile.for_each([&](float& value, int r, int c) {
    const int in_fragment = (r % Layout::rows * Layout::columns + c % Layout::columns) * Arch::wave_size;
    const int column = c / Layout::columns * side;
    visit(value, first + (r / Layout::rows * side * columns + column * side + in_fragment), column);
  });
}

// One step's share of dq = dS * k. That product runs over all the block's keys, which no single wave holds.
// So dS passes through shared memory, and the waves divide the result among them.
template <class Arch, Config config>
class DqShare {
 public:
  using Block = tile::Block<Arch, config>;

  // `offer` stores dS, and after a barrier `add` multiplies it. Both do nothing if the call has no `dq_sums`.
  REGARD_DEVICE static void offer(const Block& block, const typename Block::Scores& ds) {
    if (block.params().dq_sums.data != nullptr) stage(ds_buffer(), ds);
  }

  REGARD_DEVICE static void add(const Block& block, Step step) {
    if (block.params().dq_sums.data == nullptr) return;
    const int first_query = Arch::wave() % waves_down * rows;
    const int first_column = Arch::wave() / waves_down * columns;
    Tile<Arch, rows, columns> share{};
    add_transposed_product(share, ds_buffer(), first_query, Block::own_qk(), first_column);
    Region queries = block.other_region(block.params().other.qk, step, first_column);
    queries.first_token += first_query;
    for_each_dq_sum(block.params(), queries, config.dim, share,
                    [](float value, float* sum, int /*column*/) { Arch::atomic_add(sum, value); });
  }

 private:
  // A wave's share is two fragments high if it can also be several wide.
  static constexpr int fragments = config.dim / side * (config.columns / side) / config.waves;
  static constexpr int rows = fragments > 2 && fragments % 2 == 0 ? 2 * side : side;
  static constexpr int waves_down = config.columns / rows;
  static constexpr int columns = config.dim * waves_down / config.waves;
  static_assert(DqSums::rows % config.columns == 0 && columns % side == 0);

  REGARD_DEVICE static auto ds_buffer() {
    return Staged<typename Block::T, config.rows, config.columns>{Block::shared().ds};
  }
};

// The shape of `WriteDq`'s grid. The kernel serves every type, whatever `type` says.
inline constexpr Config write_dq_config{.type = DType::bfloat16,
                                        .job = Job::dq,
                                        .family = Family::general,
                                        .dim = arch::panel_columns,
                                        .dim_v = arch::panel_columns,
                                        .piece = arch::panel_columns,
                                        .rows = DqSums::rows,
                                        .columns = side,
                                        .waves = DqSums::rows / side,
                                        .resident_blocks = 4};

template <class Arch>
struct WriteDq {
  using Params = tile::Params;
  static constexpr Config config = write_dq_config;
  static constexpr int waves = config.waves;
  static constexpr int resident_blocks = config.resident_blocks;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Assignment assignment = assignment_of<config>(params, block);
    const Strip<Arch, config> strip(params, assignment);
    if (strip.empty()) return;
    const Region dq = strip.own_region(params.results.qk, assignment.slice * config.dim);
    Region mine = dq;
    mine.first_token += Arch::wave() * side;
    Tile<Arch, side, config.dim> tile{};
    for_each_dq_sum(params, mine, params.dq_sums.columns, tile,
                    [&](float& value, const float* sum, int column) {
                      if (column < mine.columns()) value = Arch::load(sum) * params.problem.scale;
                    });
    gpu::with_type(dq.tensor.view.dtype,
                   [&]<class T>(T) { write_tile<T, waves, Family::general>(tile, dq, 0); });
  }
};

}  // namespace regard::tile
