// The decode kernel: a block attends to one partition of the keys, for one head tile.
#pragma once

#include "backends/decode/partition_search.hpp"
#include "backends/decode/running_rows.hpp"
#include "backends/decode/scores.hpp"

namespace regard::decode {

// A block's rows in one work item, and how its waves divide the work: by fragments of rows as far as there
// are any, and then by halves of a tile of keys.
struct WaveRoles {
  int32_t kv_head;
  int32_t first_row;
  int32_t rows;
  int row_bits;  // there are 2^row_bits waves side by side on the same keys
  int key_waves;

  REGARD_INLINE WaveRoles(const Params& params, const WorkItem& item, int32_t head_tile)
      : kv_head(head_tile / params.row_tiles),
        first_row(head_tile % params.row_tiles * tile_rows),
        rows(lesser(item.queries.size() * params.problem.group - first_row, int32_t{tile_rows})),
        row_bits(rows > 2 * arch::side ? 2 : (rows > arch::side ? 1 : 0)),
        key_waves(lesser(block_waves >> row_bits, 2)) {}

  REGARD_INLINE int padded_rows() const { return arch::side << row_bits; }

  // Within the tiles.
  REGARD_INLINE int first_row_of(int wave) const { return wave * arch::side & (padded_rows() - 1); }
  REGARD_INLINE int first_step_of(int wave) const { return wave >> row_bits; }
  REGARD_INLINE bool employs(int wave) const {
    return first_row_of(wave) < rows && first_step_of(wave) < key_waves;
  }
};

template <class Arch, class T, int Dim>
struct Attend {
  using Params = decode::Params;
  static constexpr int waves = block_waves;
  static constexpr int resident_blocks = Tiling{Dim}.resident_blocks();

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int32_t partition = static_cast<int32_t>(block) / params.head_tiles;
    const int32_t head_tile = static_cast<int32_t>(block) % params.head_tiles;
    const bool writes_joins = params.parts.joins != nullptr && head_tile == 0 && Arch::thread() == 0;
    if (writes_joins && params.schedule.splits_freely()) Arch::store(params.parts.joins + partition, Join{});

    Walk walk = PartitionSearch<Arch>::start_walk(params, partition);
    for (WorkItem item; walk.next(params, item);) {
      if (writes_joins) ask_to_join(params, item, partition);
      const WaveRoles roles(params, item, head_tile);
      if (roles.rows > 0) finish(params, item, roles, attend(params, item, roles));
    }
  }

 private:
  using Layout = typename Arch::Layout;
  using Rows = RunningRows<Arch, T, Dim>;
  using Queries = arch::SharedMatrix<tile_rows, Dim>;
  static constexpr int short_tiles = 8;
  static constexpr int step_keys = Tiling{Dim}.step_keys();
  static constexpr int threads = waves * Arch::wave_size;
  static constexpr int chunk_columns = gpu::Partial<Arch>::columns;

  // With free splits, each partition that continues a sweep also helps to join it.
  REGARD_DEVICE static void ask_to_join(const Params& params, const WorkItem& item, int32_t partition) {
    Join join{
        item.first_buffer,  1, item.parts, item.batch, item.sequence.queries.first_row + item.queries.begin,
        item.queries.size()};
    if (!params.schedule.splits_freely()) {
      if (item.part == 0) Arch::store(params.parts.joins + item.batch, join);
    } else if (item.part > 0) {
      join.workers = item.parts - 1;
      join.worker = item.part - 1;
      Arch::store(params.parts.joins + partition, join);
    }
  }

  // The stages form a ring. The queries pass through the one that is filled last.
  REGARD_DEVICE static Rows attend(const Params& params, const WorkItem& item, const WaveRoles& roles) {
    Loader<Arch, Dim> loader(params, item, roles.kv_head);
    const bool is_short = item.keys.size() <= short_tiles * Stage<Dim>::keys;
    const int stages = is_short ? params.stages : params.steady_stages;
    int emptied = stages - 1;
    const Queries queries{Stage<Dim>(emptied).k.start};
    static_assert(Queries::bytes <= Stage<Dim>::bytes);
    copy_queries(params, item, roles, queries);
    REGARD_NO_UNROLL
    for (int stage = 0; stage < emptied; ++stage) loader.copy_next(Stage<Dim>(stage));

    const int first_row = roles.first_row_of(Arch::wave());
    const int first_key =
        roles.employs(Arch::wave()) ? roles.first_step_of(Arch::wave()) * step_keys : Stage<Dim>::keys;
    const Scorer<Arch, T, step_keys> scorer(params, item, roles.kv_head, roles.first_row + first_row);
    wait_for_stage(stages);
    Rows rows(queries, first_row);

    for (Interval left = item.keys; !left.empty();) {
      wait_for_stage(stages);
      loader.copy_next(Stage<Dim>(emptied));
      emptied = emptied + 1 < stages ? emptied + 1 : 0;
      const Stage<Dim> stage(emptied);
      const Interval tile = take_tile<Dim>(left);
      REGARD_NO_UNROLL
      for (int key = first_key; key < tile.size(); key += roles.key_waves * step_keys) {
        auto scores = rows.dot_products(stage.k, key);
        scorer.score(scores, {tile.begin + key, tile.end});
        rows.add(scores, stage.v, key);
      }
    }
    return rows;
  }

  // Afterwards the oldest stage is full, and no wave still reads the one before it.
  REGARD_DEVICE static void wait_for_stage(int stages) {
    if (stages == 2) {
      Arch::template wait_for_copies<0>();
    } else {
      Arch::template wait_for_copies<1>();
    }
    Arch::barrier();
  }

  REGARD_DEVICE static void copy_queries(const Params& params, const WorkItem& item, const WaveRoles& roles,
                                         Queries to) {
    const Problem& problem = params.problem;
    constexpr int lanes_per_row = Dim / chunk_columns;
    const int column = Arch::thread() % lanes_per_row * chunk_columns;
    const int32_t first_query = item.sequence.queries.first_row + item.queries.begin;
    REGARD_NO_UNROLL
    for (int n = Arch::thread() / lanes_per_row; n < roles.padded_rows(); n += threads / lanes_per_row) {
      const Row row = params.parts.row_of(roles.kv_head, roles.first_row + lesser(n, roles.rows - 1));
      const int64_t offset = problem.q.offset(item.batch, row.head, first_query + row.query, column);
      Arch::copy_async(to.at(n, column), problem.q.at<T>(offset), n < roles.rows && column < problem.dim);
    }
  }

  // ---- The waves' results meet in shared memory, a panel of columns at a time. ----

  static constexpr int panel_columns = lesser(Dim, 128);

  // A row's stats follow its columns, and the gap also spreads the rows over the banks.
  REGARD_DEVICE static arch::SharedAddress panel_at(int row, int column) {
    constexpr int row_bytes = (panel_columns + chunk_columns) * sizeof(float);
    static_assert(tile_rows * row_bytes <= 2 * Stage<Dim>::bytes);
    return row * row_bytes + column * static_cast<int>(sizeof(float));
  }

  REGARD_DEVICE static void finish(const Params& params, const WorkItem& item, const WaveRoles& roles,
                                   const Rows& rows) {
    Arch::barrier();
    REGARD_UNROLL
    for (int first_column = 0; first_column < Dim; first_column += panel_columns) {
      if (roles.employs(Arch::wave())) store_panel(roles, rows, first_column);
      Arch::barrier();
      write_panel(params, item, roles, first_column);
      Arch::barrier();
    }
  }

  REGARD_DEVICE static void store_panel(const WaveRoles& roles, const Rows& rows, int first_column) {
    const int column = Layout::first_column(Arch::lane());
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const RowStats stats = rows.stats(r);
      const int in_fragment = Layout::first_row(Arch::lane()) + Layout::row_step(r);
      if (roles.first_row_of(Arch::wave()) + in_fragment >= roles.rows) continue;
      const int row = Arch::wave() * arch::side + in_fragment;
      if (column == 0) Arch::store_shared(panel_at(row, panel_columns), stats);
      REGARD_UNROLL
      for (int n = 0; n < panel_columns; n += arch::side) {
        REGARD_UNROLL
        for (int c = 0; c < Layout::columns; ++c) {
          Arch::store_shared(panel_at(row, n + column + Layout::column_step(c)),
                             rows.out((first_column + n) / arch::side).at[r][c]);
        }
      }
    }
  }

  REGARD_DEVICE static gpu::Partial<Arch> load_from_panel(int row, int column) {
    return {Arch::template load_shared<RowStats>(panel_at(row, panel_columns)),
            {Arch::template load_shared<Elements<float>>(panel_at(row, column)),
             Arch::template load_shared<Elements<float>>(panel_at(row, column + Elements<float>::count))}};
  }

  REGARD_DEVICE static void write_panel(const Params& params, const WorkItem& item, const WaveRoles& roles,
                                        int first_column) {
    constexpr int lanes_per_row = panel_columns / chunk_columns;
    const int in_panel = Arch::thread() % lanes_per_row * chunk_columns;
    const int column = first_column + in_panel;
    if (column >= params.problem.dim_v) return;
    REGARD_NO_UNROLL
    for (int n = Arch::thread() / lanes_per_row; n < roles.rows; n += threads / lanes_per_row) {
      gpu::Partial<Arch> partial = load_from_panel(n, in_panel);
      if (roles.key_waves == 2) partial.join(load_from_panel(roles.padded_rows() + n, in_panel));
      if (item.parts > 1) {
        const int64_t buffer = item.first_buffer + item.part;
        partial.store(params.parts, params.parts.index(buffer, roles.kv_head, roles.first_row + n), column);
      } else {
        const Row row = params.parts.row_of(roles.kv_head, roles.first_row + n);
        const int32_t query = item.sequence.queries.first_row + item.queries.begin + row.query;
        partial.template write_result<T>(params.problem.sinks, params.outputs, item.batch, row.head, query,
                                         column);
      }
    }
  }
};

}  // namespace regard::decode
