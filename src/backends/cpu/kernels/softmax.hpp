// The online softmax, which prefill and decode share, and the results that it ends in.
#pragma once

#include <cfloat>

#include "backends/cpu/kernels/dropout.hpp"
#include "backends/cpu/kernels/scores.hpp"
#include "semantics/softmax.hpp"

namespace regard::cpu::REGARD_ISA {

// The arithmetic that ends a row. It runs once for each query, so it can afford double precision.
struct RowMath {
  using Real = double;
  static double exp(double x) { return __builtin_exp(x); }
  static double log(double x) { return __builtin_log(x); }
  static double reciprocal(double x) { return 1 / x; }
};

inline float sink_of(const Problem& problem, const Entry& entry, int32_t head, int32_t i) {
  const bool has_sink =
      problem.sinks.given() && entry.query(problem.band, i).segment != SegmentToken::padding;
  return has_sink ? problem.sinks.load(problem.sinks.offset(0, head)) : -infinity;
}

// Writes one query's out, lse and statistics, from its softmax over all keys.
inline void write_results(const Call& call, const Entry& entry, int32_t head, int32_t i, RowStats keys,
                          const float* values) {
  const Problem& problem = call.problem;
  const auto [stats, row_lse, factor, max_score] =
      finish_row<RowMath>(keys, sink_of(problem, entry, head, i));
  const float descale = descale_of(problem.v_descale, entry.batch, head / problem.group);

  const auto& [out, lse, kept_stats, max_scores] = call.outputs;
  write_row(out, entry.query_offset(out, head, i), values, problem.dim_v,
            static_cast<float>(factor * problem.dropout.keep_scale * descale));
  if (lse.given()) *lse.at<float>(entry.query_offset(lse, head, i)) = row_lse;
  if (max_scores.given()) *max_scores.at<float>(entry.query_offset(max_scores, head, i)) = max_score;
  if (kept_stats.given()) {
    float* columns = kept_stats.at<float>(entry.query_offset(kept_stats, head, i));
    columns[0] = stats.max;
    columns[kept_stats.column_stride] = stats.sum;
  }
}

struct PanelState {
  BoundedPanel bounded;
  int32_t kv_head;
  Matrix<Word> q;
  Matrix<float> values;  // the weighted sums of v, once it `has_values`
  Floats* sums;          // each row's sum of weights, still spread over the lanes
  float* maxima;
  bool has_q = false, has_values = false, finished = false;
};

// The panels of a task, over the keys seen so far.
class OnlineSoftmax {
 public:
  OnlineSoftmax(Scratch& scratch, const Call& call, const ForwardTask& task)
      : call_(call),
        problem_(call.problem),
        task_(task),
        entry_(*task.entry),
        grid_(entry_.queries(), problem_.group, forward_panel_rows(problem_)),
        kept_(scratch, problem_.dropout, entry_.batch, grid_.rows(), max_block_keys),
        q_rows_(scratch, problem_.q, problem_.dim),
        states_(scratch.take<PanelState>(panels())) {
    start(scratch);
  }

  int panels() const { return task_.kv_heads.size() * task_.panels.count; }
  int panel_rows() const { return grid_.rows(); }
  PanelState& operator[](int n) const { return states_[n]; }

  void pack_queries(PanelState& state) {
    q_rows_.list_queries(entry_, state.bounded.panel);
    pack_rows(q_rows_, state.q);
    state.has_q = true;
  }

  void clear_values(PanelState& state) const {
    __builtin_memset(state.values.data, 0, panel_rows() * state.values.pitch * sizeof(float));
    state.has_values = true;
  }

  // Turns a tile's scores into weights, as operands. Returns the factor for each row's values so far.
  const float* weigh(const Tile& tile, Matrix<float> x, PanelState& state) {
    kept_.draw(tile);
    raise_maxima(tile, x, state.maxima, shrink_);
    exponentiate(tile, x, state, shrink_);
    return shrink_;
  }

  // Finishes the panels that have not been finished singly.
  void finish() const {
    for (int n = 0; n < panels(); ++n) {
      if (!states_[n].finished) finish(states_[n]);
    }
  }

  void finish(PanelState& state) const {
    state.finished = true;
    if (!state.has_values) clear_values(state);
    state.bounded.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const RowStats stats{state.maxima[row], sum_of(state.sums[row])};
      if (task_.partials == nullptr) {
        write_results(call_, entry_, head, i, stats, state.values[row]);
      } else {
        float* partial = task_.partials + (int64_t{head} * entry_.queries() + i) * partial_floats(problem_);
        __builtin_memcpy(partial, state.values[row], round_up(problem_.dim_v, lanes) * sizeof(float));
        store(partial + problem_.dim_v, stats);
      }
    });
  }

 private:
  void start(Scratch& scratch) {
    const int rows = panels() * panel_rows();
    const int padded_rows = round_up(panel_rows(), lanes);
    const auto q = take_matrix<Word>(scratch, rows, words_for(problem_.dim));
    const auto values = take_matrix<float>(scratch, rows, problem_.dim_v);
    auto* sums = scratch.take_zeros<Floats>(rows);
    auto* maxima = scratch.take<float>(panels() * padded_rows);
    // Maxima start finite: a hidden pair's score is -inf, and -inf less -inf would be NaN.
    for (int n = 0; n < panels() * padded_rows; n += lanes) store(maxima + n, splat(-FLT_MAX));

    for (int n = 0; n < panels(); ++n) {
      const int32_t kv_head = task_.kv_heads.begin + n / task_.panels.count;
      const Panel panel = grid_.panel(kv_head, task_.panels.first + n % task_.panels.count);
      const int first = n * panel_rows();
      states_[n] = {{problem_, entry_, panel}, kv_head,      q.from(first),
                    values.from(first),        sums + first, maxima + n * padded_rows};
    }
  }

  static void raise_maxima(const Tile& tile, Matrix<float> x, float* maxima, float* shrink) {
    const int rows = tile.rows();
    const int columns = tile.columns();
    float found[max_panel_rows] = {};
    for (int row = 0; row < rows; ++row) {
      // Two running maxima hide the latency. With an odd count of vectors, both start from the first.
      const float* scores = x[row];
      const int second = ceil_div(columns, lanes) % 2 == 0 ? lanes : 0;
      Floats max = larger(load<Floats>(scores), splat(maxima[row]));
      Floats other = larger(load<Floats>(scores + second), splat(maxima[row]));
      for (int column = second + lanes; column < columns; column += 2 * lanes) {
        max = larger(load<Floats>(scores + column), max);
        other = larger(load<Floats>(scores + column + lanes), other);
      }
      found[row] = reduce(larger(max, other), [](Floats a, Floats b) { return larger(a, b); });
    }
    for (int row = 0; row < rows; row += lanes) {
      store(shrink + row, exponential(load<Floats>(maxima + row) - load<Floats>(found + row)));
      store(maxima + row, load<Floats>(found + row));
    }
  }

  // The sums take the weights before dropout.
  void exponentiate(const Tile& tile, Matrix<float> x, PanelState& state, const float* shrink) const {
    const int rows = tile.rows();
    const int columns = tile.columns();
    for (int row = 0; row < rows; ++row) {
      const Floats max = splat(state.maxima[row]);
      const KeptRow kept = kept_[row];
      float* scores = x[row];
      Floats sum{};
#pragma GCC unroll 2
      for (int column = 0; column < columns; column += lanes) {
        const Floats weight = exponential(load<Floats>(scores + column) - max);
        sum += weight;
        store_operands(as_operands(scores) + column, kept(weight, column));
      }
      state.sums[row] = multiply_add(state.sums[row], splat(shrink[row]), sum);
    }
  }

  const Call& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const Entry& entry_;
  PanelGrid grid_;
  Kept kept_;
  Rows q_rows_;
  PanelState* states_;
  float shrink_[max_panel_rows];
};

inline void merge(const Call& call, const MergeTask& task) {
  const Problem& problem = call.problem;
  const Entry& entry = *task.entry;
  const int64_t row_floats = partial_floats(problem);
  Scratch scratch;
  auto* values = scratch.take<float>(row_floats);
  for (int32_t i = 0; i < entry.queries(); ++i) {
    const Matrix<const float> parts{task.partials + (int64_t{task.head} * entry.queries() + i) * row_floats,
                                    row_floats * entry.queries() * problem.heads};
    const auto stats_of = [&](int32_t part) { return load<RowStats>(parts[part] + problem.dim_v); };
    float max = -FLT_MAX;
    for (int32_t part = 0; part < task.parts; ++part) max = greater(max, stats_of(part).max);

    double sum = 0;
    __builtin_memset(values, 0, row_floats * sizeof(float));
    for (int32_t part = 0; part < task.parts; ++part) {
      const Floats shrink = exponential(splat(stats_of(part).max - max));
      sum += double{shrink[0]} * stats_of(part).sum;
      update_row(values, problem.dim_v, [&](Floats total, int column) {
        return multiply_add(load<Floats>(parts[part] + column), shrink, total);
      });
    }
    write_results(call, entry, task.head, i, {max, static_cast<float>(sum)}, values);
  }
}

}  // namespace regard::cpu::REGARD_ISA
