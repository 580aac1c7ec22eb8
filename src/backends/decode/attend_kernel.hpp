// The decode kernel. A block runs the work items of one partition, for one head tile (see schedule.hpp).
//
// For each item it loads the queries into registers, and streams tiles of keys and values through a ring of
// two or three stages in shared memory. Each wave keeps an online softmax over its share of the rows and keys
// (roles.hpp). At the end the block merges its waves' results, and writes them to out or, if the sweep is
// split, to the workspace.
#pragma once

#include "backends/decode/items.hpp"
#include "backends/decode/running_rows.hpp"
#include "backends/decode/scores.hpp"

namespace regard::decode {

// `T` is the cache's type. It is also q's, except that with Float8 q's type is a run-time value.
template <class Arch, class T, int Dim, bool Solo = false>
struct Attend {
  using Params = decode::Params;
  static constexpr Tiling tiling{.dim = Dim, .e4m3 = std::is_same_v<T, Float8>, .solo = Solo};
  static constexpr int waves = tiling.waves();
  static constexpr int resident_blocks = tiling.resident_blocks();
  static constexpr bool waits_itself = true;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    Items<Arch, tiling> items(params, block);
    items.start();
    for (WorkItem item; items.next(item);) {
      const Roles roles = items.roles(item);
      finish(params, item, roles, attend(params, item, roles));
    }
  }

 private:
  using Layout = typename Arch::Layout;
  static constexpr bool is_e4m3 = tiling.e4m3;
  using Roles = WaveRoles<tiling>;
  using Mine = Columns<Arch, tiling>;
  using Stage = decode::Stage<tiling>;
  using Rows = RunningRows<Arch, std::conditional_t<is_e4m3, Float16, T>, tiling>;
  static constexpr int short_tiles = 8;
  static constexpr int step_keys = tiling.step_keys();
  static constexpr int threads = waves * Arch::wave_size;
  using Partial = gpu::Partial<Arch>;
  static constexpr int chunk_columns = Partial::columns;

  // The main loop. `emptied` is the stage that was read last, and so is the next to be filled. 16-bit queries
  // pass through the ring's last stage before the first keys go there.
  REGARD_DEVICE static Rows attend(const Params& params, const WorkItem& item, const Roles& roles) {
    Loader<Arch, tiling> loader(params, item, roles.kv_head);
    const bool is_short = item.keys.size() <= short_tiles * Stage::keys;
    const int stages = is_short ? params.stages : params.steady_stages;
    int emptied = stages - 1;
    if constexpr (!is_e4m3) Queries<Arch, tiling>::copy(params, item, roles, {Stage(emptied).matrix.start});
    REGARD_NO_UNROLL
    for (int stage = 0; stage < emptied; ++stage) loader.copy_next(Stage(stage));

    const int first_row = roles.first_row_of(Mine::team());
    const int first_key =
        roles.employs(Mine::team()) ? roles.first_step_of(Mine::team()) * step_keys : Stage::keys;
    const Scorer<Arch, T, step_keys> scorer(params, item, roles.kv_head, roles.first_row + first_row);
    Rows rows(load_queries(params, item, roles, stages));

    for (Interval left = item.keys; !left.empty();) {
      wait_for_stage(stages);
      loader.copy_next(Stage(emptied));
      emptied = emptied + 1 < stages ? emptied + 1 : 0;
      const Stage stage(emptied);
      const Interval tile = Stage::take_tile(left);
      REGARD_NO_UNROLL
      for (int key = first_key; key < tile.size(); key += roles.key_teams * step_keys) {
        auto scores = rows.dot_products(stage.matrix, key);
        scorer.score(scores, {tile.begin + key, tile.end});
        rows.add(scores, stage.values(params), key);
      }
    }
    return rows;
  }

  REGARD_DEVICE static Queries<Arch, tiling> load_queries(const Params& params, const WorkItem& item,
                                                          const Roles& roles, int stages) {
    const int first_row = roles.first_row_of(Mine::team());
    if constexpr (is_e4m3) {
      return {params, item, roles, first_row};
    } else {
      wait_for_stage(stages);
      return {{Stage(stages - 1).matrix.start}, first_row};
    }
  }

  // Waits until the oldest copies have landed, and every wave has finished with the stage that it read
  // before.
  REGARD_DEVICE static void wait_for_stage(int stages) {
    if (stages == 2) {
      Arch::template wait_for_copies<0>();
    } else {
      Arch::template wait_for_copies<1>();
    }
    Arch::barrier();
  }

  // ---- The epilogue merges the waves' results in shared memory, a panel of columns at a time. ----

  static constexpr int dim_v = tiling.dim_v();
  static constexpr int panel_columns = lesser(Dim, 128);

  // A row's max and sum are stored after its columns. That padding also avoids bank conflicts between rows.
  REGARD_DEVICE static arch::SharedAddress panel_at(int row, int column) {
    constexpr int row_bytes = (panel_columns + chunk_columns) * sizeof(float);
    static_assert(tiling.rows() * row_bytes <= tiling.shared_bytes(2));
    return row * row_bytes + column * static_cast<int>(sizeof(float));
  }

  REGARD_DEVICE static void finish(const Params& params, const WorkItem& item, const Roles& roles,
                                   const Rows& rows) {
    Arch::barrier();
    REGARD_UNROLL
    for (int first_column = 0; first_column < dim_v; first_column += panel_columns) {
      if (roles.employs(Mine::team())) store_panel(roles, rows, first_column);
      Arch::barrier();
      write_panel(params, item, roles, first_column);
      Arch::barrier();
    }
  }

  REGARD_DEVICE static void store_panel(const Roles& roles, const Rows& rows, int first_column) {
    constexpr int fragments = panel_columns / arch::side / tiling.column_waves();
    REGARD_UNROLL
    for (int r = 0; r < Layout::rows; ++r) {
      const RowStats stats = rows.stats(r);
      const int in_fragment = Layout::first_row(Arch::lane()) + Layout::row_step(r);
      if (roles.first_row_of(Mine::team()) + in_fragment >= roles.rows) continue;
      const int row = Mine::team() * arch::side + in_fragment;
      if (Rows::column_of(0, 0) == 0) Arch::store_shared(panel_at(row, panel_columns), stats);
      REGARD_UNROLL
      for (int n = 0; n < fragments; ++n) {
        const auto& sums = rows.out(first_column / panel_columns * fragments + n);
        REGARD_UNROLL
        for (int c = 0; c < Layout::columns; ++c)
          Arch::store_shared(panel_at(row, Rows::column_of(n, c)), sums.at[r][c]);
      }
    }
  }

  REGARD_DEVICE static Partial load_from_panel(int row, int column) {
    return {Arch::template load_shared<RowStats>(panel_at(row, panel_columns)),
            {Arch::template load_shared<Elements<float>>(panel_at(row, column)),
             Arch::template load_shared<Elements<float>>(panel_at(row, column + Elements<float>::count))}};
  }

  REGARD_DEVICE static void write_panel(const Params& params, const WorkItem& item, const Roles& roles,
                                        int first_column) {
    constexpr int lanes_per_row = panel_columns / chunk_columns;
    const int in_panel = Arch::thread() % lanes_per_row * chunk_columns;
    const int column = first_column + in_panel;
    if (column >= params.problem.dim_v) return;
    REGARD_NO_UNROLL
    for (int n = Arch::thread() / lanes_per_row; n < roles.rows; n += threads / lanes_per_row) {
      Partial partial = load_from_panel(n, in_panel);
      REGARD_NO_UNROLL
      for (int team = 1; team < roles.key_teams; ++team)
        partial.join(load_from_panel(team * roles.padded_rows() + n, in_panel));
      if constexpr (is_e4m3)
        partial.scale(descale_of(params.problem.v_descale, item.batch, roles.kv_head) / Rows::weight_scale);
      if (item.parts > 1) {
        const int64_t buffer = item.first_buffer + item.part;
        partial.store(params.parts, params.parts.index(buffer, roles.kv_head, roles.first_row + n), column);
      } else {
        const Row row = params.parts.row_of(roles.kv_head, roles.first_row + n);
        const int32_t query = item.sequence.queries.first_row + item.queries.begin + row.query;
        const gpu::ResultRow<Arch> result(partial.stats, params.problem.sinks, params.outputs, item.batch,
                                          row.head, query);
        result.template write<std::conditional_t<is_e4m3, void, T>>(partial, column);
        if (column == 0) result.write_stats();
      }
    }
  }
};

}  // namespace regard::decode
