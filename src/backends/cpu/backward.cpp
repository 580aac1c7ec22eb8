// Backward's schedule. Whoever computes them, dq takes its tiles in the order of rising keys, and dk and dv
// take theirs in the order of falling queries. So the thread count may choose the cuts and change no bit.
//
// A *head set* is the heads that must be summed together: one key-value head of one entry, or all of those
// that share a dbias. Its queries and keys are cut into a grid of *cells*. A small set goes to one thread
// whole. The threads work on large sets together by taking the cells of one diagonal at a time, which have no
// sum in common.
#include <algorithm>
#include <optional>
#include <utility>

#include "backends/cpu/bias_gradient.hpp"
#include "backends/cpu/lookahead.hpp"
#include "backends/cpu/passes.hpp"
#include "semantics/views.hpp"

namespace regard::cpu {
namespace {

// A set is large if fewer than this many of its size would be one thread's work.
constexpr int sets_per_thread = 3;

struct HeadSet {
  std::span<const Entry> entries;
  Interval kv_heads;
  double work = 0;
};

// A head set that is being worked on: its cells, and its sums.
struct CellGrid {
  const HeadSet* set = nullptr;
  Interval queries, keys;
  int32_t cell_queries = 0, cell_keys = 0;
  std::vector<HeadSums> heads;

  int32_t rows() const { return ceil_div(queries.end, cell_queries); }
  int32_t columns() const { return ceil_div(keys.end, cell_keys); }
  Interval queries_of(int32_t row) const { return part_of(queries, cell_queries, row); }
  Interval keys_of(int32_t column) const { return part_of(keys, cell_keys, column); }
};

// Null where the gradient is not wanted.
std::unique_ptr<ExactSums> exact_sums_for(const Argument& gradient, const Call& call) {
  const View& view = view_of(gradient, call);
  return view.given() ? std::make_unique<ExactSums>(view, extent_of(gradient, call)) : nullptr;
}

class BackwardPass {
 public:
  BackwardPass(const Call& call, const Kernels& kernels, int threads)
      : call_(call),
        problem_(call.problem),
        gradients_(call.gradients),
        kernels_(kernels),
        entries_(problem_),
        threads_(threads, 2.5 * entries_.work()),
        bias_form_(bias_form_of(gradients_)),
        drelative_bias_(exact_sums_for(argument_named("drelative_bias"), call)),
        dscore_floats_(exact_sums_for(argument_named("dscore_floats"), call)) {
    if (bias_form_ == BiasForm::by_key) bias_by_key_.emplace(call, entries_);
  }

  void run() {
    clear_unreached();
    Scratch scratch;
    deltas_ = scratch.take<float>(entries_.total_queries() * problem_.heads);

    const std::vector<HeadSet> sets = make_head_sets();
    const auto is_large = [&](const HeadSet& set) {
      return threads_.count() > 1 && set.work * sets_per_thread * threads_.count() > entries_.work();
    };
    const auto small = std::ranges::partition_point(sets, is_large);
    run_together({sets.begin(), small});
    threads_.for_each_looking_ahead(sets.end() - small, [&](int64_t n, int64_t next) {
      run_alone(small[n], next >= 0 ? &small[next] : nullptr);
    });

    if (bias_by_key_) bias_by_key_->write();
    if (drelative_bias_) drelative_bias_->write();
    if (dscore_floats_) dscore_floats_->write();
    write_gradients_from_deltas(call_, entries_, deltas_);
  }

 private:
  void clear_unreached() const {
    const auto clear = [&](const View& view, const Side& side, int32_t heads, int32_t columns) {
      if (entries_.all().empty()) {
        fill(view, {side.packed() ? 1 : problem_.batch, heads, side.capacity, columns}, 0);
      } else {
        fill_padding(threads_, problem_, side, view, heads, columns, 0);
      }
    };
    clear(gradients_.dq, problem_.queries, problem_.heads, problem_.dim);
    clear(gradients_.dk, problem_.keys, problem_.kv_heads, problem_.dim);
    clear(gradients_.dv, problem_.keys, problem_.kv_heads, problem_.dim_v);
    if (entries_.all().empty()) fill(gradients_.dbias, gradients_.bias_shape, 0);
  }

  // Sorted by their work, the largest first.
  std::vector<HeadSet> make_head_sets() const {
    const bool by_pair = bias_form_ == BiasForm::by_pair;
    const std::span<const Entry> all = entries_.all();
    const size_t entries = by_pair && gradients_.bias_shape.batch == 1 ? all.size() : 1;
    const int32_t kv_heads = by_pair && gradients_.bias_shape.heads == 1 ? problem_.kv_heads : 1;
    std::vector<HeadSet> sets;
    for (size_t first = 0; first < all.size(); first += entries) {
      double work = 0;
      for (const Entry& entry : all.subspan(first, entries)) work += kv_heads * work_of_head(problem_, entry);
      for (int32_t kv_head = 0; kv_head < problem_.kv_heads; kv_head += kv_heads) {
        sets.push_back({all.subspan(first, entries), {kv_head, kv_head + kv_heads}, work});
      }
    }
    std::ranges::stable_sort(sets, std::greater{}, &HeadSet::work);
    return sets;
  }

  void expect_inputs(Prefetcher& ahead, const Entry& entry, Interval kv_heads) const {
    const Panel rows = rows_of(entry, kv_heads);
    expect_k_and_v(ahead, problem_, entry, kv_heads, {0, lesser(entry.keys(), backward_block_keys)});
    expect_queries(ahead, entry, problem_.q, problem_.dim, rows);
    expect_queries(ahead, entry, gradients_.dout, problem_.dim_v, rows);
    expect_queries(ahead, entry, call_.outputs.out, problem_.dim_v, rows);
  }

  void expect_results(Prefetcher& ahead, const Entry& entry, Interval kv_heads) const {
    expect_keys(ahead, problem_, entry, gradients_.dv, problem_.dim_v, kv_heads, {0, entry.keys()});
    expect_keys(ahead, problem_, entry, gradients_.dk, problem_.dim, kv_heads, {0, entry.keys()});
    expect_queries(ahead, entry, gradients_.dq, problem_.dim, rows_of(entry, kv_heads));
  }

  Panel rows_of(const Entry& entry, Interval kv_heads) const {
    return {{kv_heads.begin * problem_.group, kv_heads.end * problem_.group}, {0, entry.queries()}};
  }

  void run_alone(const HeadSet& set, const HeadSet* next) {
    Prefetcher ahead;
    if (next != nullptr) {
      for (const Entry& entry : next->entries) expect_inputs(ahead, entry, next->kv_heads);
    }
    for (const Entry& entry : set.entries) expect_results(ahead, entry, set.kv_heads);

    Scratch scratch;
    const CellGrid grid = make_grid(scratch, set, 1);
    for (const HeadSums& head : grid.heads) start(head, grid.queries, grid.keys);
    for (int32_t row = grid.rows() - 1; row >= 0; --row) {
      for (int32_t column = 0; column < grid.columns(); ++column) run_cell(grid, row, column, ahead);
    }
    for (const HeadSums& head : grid.heads) finish(head, grid.queries, grid.keys);
  }

  void run_together(std::span<const HeadSet> sets) {
    if (sets.empty()) return;
    Scratch scratch;
    // Enough cells that most diagonals have several for each thread.
    const auto cuts = static_cast<int32_t>(ceil_div<int64_t>(6 * threads_.count(), std::ssize(sets)));
    std::vector<CellGrid> grids;
    for (const HeadSet& set : sets) grids.push_back(make_grid(scratch, set, cuts));

    for_each_slice(grids, &BackwardPass::start);
    for (int32_t diagonal = 0; run_diagonal(grids, diagonal); ++diagonal) {
    }
    for_each_slice(grids, &BackwardPass::finish);
  }

  // Runs `step` over all queries and keys of all heads, a row and a column of cells at a time.
  void for_each_slice(std::span<const CellGrid> grids,
                      void (BackwardPass::*step)(const HeadSums&, Interval, Interval) const) const {
    struct Slice {
      const HeadSums* head;
      Interval queries, keys;
    };
    std::vector<Slice> slices;
    for (const CellGrid& grid : grids) {
      for (const HeadSums& head : grid.heads) {
        for (int32_t n = 0; n < greater(grid.rows(), grid.columns()); ++n) {
          slices.push_back({&head, grid.queries_of(n), grid.keys_of(n)});
        }
      }
    }
    threads_.for_each(std::ssize(slices),
                      [&](int64_t n) { (this->*step)(*slices[n].head, slices[n].queries, slices[n].keys); });
  }

  // Diagonals count from the last queries and the first keys. Returns whether any grid has this one.
  bool run_diagonal(std::span<const CellGrid> grids, int32_t diagonal) {
    struct Cell {
      const CellGrid* grid;
      int32_t row, column;
    };
    std::vector<Cell> cells;
    bool exists = false;
    for (const CellGrid& grid : grids) {
      exists = exists || diagonal < grid.rows() + grid.columns() - 1;
      for (int32_t column = 0; column < grid.columns(); ++column) {
        const int32_t row = grid.rows() - 1 - (diagonal - column);
        if (row >= 0 && row < grid.rows() && has_work(grid, row, column))
          cells.push_back({&grid, row, column});
      }
    }
    threads_.for_each(std::ssize(cells), [&](int64_t n) {
      Prefetcher ahead;
      run_cell(*cells[n].grid, cells[n].row, cells[n].column, ahead);
    });
    return exists;
  }

  // Cuts each axis into about `cuts` cells of whole tiles, and takes the sums.
  CellGrid make_grid(Scratch& scratch, const HeadSet& set, int32_t cuts) const {
    const bool by_pair = bias_form_ == BiasForm::by_pair;
    const Shape& bias = gradients_.bias_shape;
    CellGrid grid{.set = &set,
                  .queries = {0, by_pair ? bias.rows : set.entries[0].queries()},
                  .keys = {0, by_pair ? bias.columns : set.entries[0].keys()}};
    const auto cell_size = [&](int32_t length, int32_t tile, int32_t most_tiles) {
      return tile *
             clamped(ceil_div(ceil_div(length, tile), cuts), 1, by_pair ? most_tiles : INT32_MAX / tile);
    };
    // A cell's part of dbias has to stay in the cache.
    const int32_t panels = sums_in_place(gradients_.dbias) ? 8 : 3;
    grid.cell_queries = cell_size(grid.queries.end, backward_panel_rows,
                                  bias.heads == 1 ? panels : ceil_div(panels, problem_.group));
    grid.cell_keys = cell_size(grid.keys.end, backward_block_keys, 4);

    int64_t floats = 0;
    for (const Entry& entry : set.entries) floats += set.kv_heads.size() * sizes_of(entry).total();
    auto* next = scratch.take<float>(floats);
    const auto take = [&](const View& gradient, int64_t size) {
      return gradient.given() ? std::exchange(next, next + size) : nullptr;
    };
    for (const Entry& entry : set.entries) {
      const SumSizes sizes = sizes_of(entry);
      for (int32_t kv_head = set.kv_heads.begin; kv_head < set.kv_heads.end; ++kv_head) {
        grid.heads.push_back({&entry, kv_head, take(gradients_.dq, sizes.dq), take(gradients_.dk, sizes.dk),
                              take(gradients_.dv, sizes.dv)});
      }
    }
    return grid;
  }

  struct SumSizes {
    int64_t dq, dk, dv;

    int64_t total() const { return dq + dk + dv; }
  };

  SumSizes sizes_of(const Entry& entry) const {
    const PanelGrid panels = panels_of(entry);
    const int64_t keys = entry.keys();
    return {gradients_.dq.given() ? panels.count() * panels.rows() * pitch_for(problem_.dim) : 0,
            gradients_.dk.given() ? keys * pitch_for(problem_.dim) : 0,
            gradients_.dv.given() ? keys * pitch_for(problem_.dim_v) : 0};
  }

  PanelGrid panels_of(const Entry& entry) const {
    return {entry.queries(), problem_.group, backward_panel_rows};
  }

  bool has_work(const CellGrid& grid, int32_t row, int32_t column) const {
    if (bias_form_ == BiasForm::by_pair) return true;
    return !(keys_seen(problem_, grid.set->entries[0], grid.queries_of(row)) & grid.keys_of(column)).empty();
  }

  void run_cell(const CellGrid& grid, int32_t row, int32_t column, Prefetcher& ahead) {
    const Interval queries = grid.queries_of(row);
    const Interval keys = grid.keys_of(column);
    if (bias_form_ == BiasForm::by_pair) {
      Scratch scratch;
      const Entry& first = grid.set->entries[0];
      const BiasCell dbias(scratch, call_, first.batch, grid.set->kv_heads, queries, keys);
      if (!sums_in_place(gradients_.dbias))
        expect_pairs(ahead, first, gradients_.dbias, {rows_of(first, grid.set->kv_heads).heads, queries},
                     keys);
      for (const HeadSums& head : grid.heads) accumulate(head, queries, keys, dbias.sums(), ahead);
      dbias.write(kernels_);
    } else {
      const HeadSums& head = grid.heads[0];
      accumulate(head, queries, keys, bias_by_key_ ? bias_by_key_->sums(*head.entry) : BiasSums{}, ahead);
    }
  }

  void accumulate(const HeadSums& head, Interval queries, Interval keys, const BiasSums& dbias,
                  Prefetcher& ahead) const {
    BackwardTask task{.sums = head,
                      .keys = keys,
                      .dbias = dbias,
                      .drelative_bias = drelative_bias_.get(),
                      .dscore_floats = dscore_floats_.get(),
                      .deltas = deltas_};
    if (!task.needs_dx() && head.dv == nullptr) return;
    const PanelGrid panels = panels_of(*head.entry);
    const int copies = kernels_.operand_bytes == 2 ? 2 : 1;
    const int row_bytes =
        (problem_.dim + problem_.dim_v) * kernels_.operand_bytes * copies + problem_.dim * 4;
    const int64_t fitting = greater(kernels_.task_bytes / (panels.rows() * row_bytes), 3);
    const int64_t first = panels.first_from(queries.begin);
    for (int64_t end = panels.first_from(queries.end); end > first;) {
      const int64_t count = ceil_div(end - first, ceil_div(end - first, fitting));
      end -= count;
      task.panels = {end, static_cast<int32_t>(count)};
      const Panel rows = panels.bounds({head.kv_head, head.kv_head + 1}, task.panels);
      const std::vector<Interval> seen =
          entries_.index_of(*head.entry).blocks_seen(rows, keys, backward_block_keys);
      if (seen.empty()) continue;
      task.blocks = {seen.data(), static_cast<int32_t>(seen.size())};
      kernels_.backward(call_, task, ahead);
    }
  }

  // Calls `visit(panel, its sums of dq)` for the panels of these queries.
  template <class Visit>
  void for_each_panel(const HeadSums& head, Interval queries, Visit visit) const {
    const PanelGrid panels = panels_of(*head.entry);
    const int64_t floats = panels.rows() * pitch_for(problem_.dim);
    for (int64_t n = panels.first_from(queries.begin); n < panels.first_from(queries.end); ++n) {
      visit(panels.panel(head.kv_head, n), head.dq != nullptr ? head.dq + n * floats : nullptr);
    }
  }

  void start(const HeadSums& head, Interval queries, Interval keys) const {
    for_each_panel(head, queries, [&](const Panel& panel, float* dq) {
      kernels_.compute_deltas(call_, *head.entry, panel, deltas_);
      if (dq != nullptr) std::fill_n(dq, panel.rows() * pitch_for(problem_.dim), 0.0F);
    });
    keys = keys & Interval{0, head.entry->keys()};
    const auto clear = [&](float* sums, int64_t pitch) {
      if (sums != nullptr && !keys.empty()) std::fill_n(sums + keys.begin * pitch, keys.size() * pitch, 0.0F);
    };
    clear(head.dk, pitch_for(problem_.dim));
    clear(head.dv, pitch_for(problem_.dim_v));
  }

  void finish(const HeadSums& head, Interval queries, Interval keys) const {
    const Entry& entry = *head.entry;
    for_each_panel(head, head.dq != nullptr ? queries : Interval{}, [&](const Panel& panel, const float* dq) {
      panel.for_each_row([&](int row, int32_t query_head, int32_t i) {
        kernels_.write_row(gradients_.dq, entry.query_offset(gradients_.dq, query_head, i),
                           dq + row * pitch_for(problem_.dim), problem_.dim, problem_.scale);
      });
    });
    const auto write = [&](const View& view, const float* sums, int dim, float factor) {
      for (int64_t j = keys.begin; sums != nullptr && j < lesser(keys.end, entry.keys()); ++j) {
        const int64_t offset = view.offset(entry.batch, head.kv_head, entry.sequence.keys.first_row + j);
        kernels_.write_row(view, offset, sums + j * pitch_for(dim), dim, factor);
      }
    };
    write(gradients_.dk, head.dk, problem_.dim, problem_.scale);
    write(gradients_.dv, head.dv, problem_.dim_v, problem_.dropout.keep_scale);
  }

  const Call& call_;
  const Problem& problem_;
  const Gradients& gradients_;
  const Kernels& kernels_;
  Entries entries_;
  Threads threads_;
  BiasForm bias_form_;
  std::optional<BiasByKey> bias_by_key_;
  std::unique_ptr<ExactSums> drelative_bias_, dscore_floats_;
  float* deltas_ = nullptr;
};

}  // namespace

void run_backward(const Call& call, const Kernels& kernels, int threads) {
  BackwardPass(call, kernels, threads).run();
}

}  // namespace regard::cpu
