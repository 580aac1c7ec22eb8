// Forward: an online softmax over blocks of keys. Keys run along the lanes, for prefill and decode alike.
#pragma once

#include <cfloat>

#include "backends/cpu/kernels/dropout.hpp"
#include "backends/cpu/kernels/scores.hpp"

namespace regard::cpu::REGARD_ISA {

// Writes one query's results, from its softmax over all keys. The sink joins here.
inline void finish_row(const Call& call, const Entry& entry, int32_t head, int32_t i, RowStats stats,
                       const float* values) {
  const Problem& problem = call.problem;
  const bool is_padding = entry.query(problem.band, i).segment == SegmentToken::padding;
  double sum = stats.sum;
  double shrink = 1;
  if (problem.sinks.given() && !is_padding) {
    const float sink = problem.sinks.load(problem.sinks.offset(0, head));
    const float max = greater(stats.max, sink);
    shrink = __builtin_exp(double{stats.max} - max);
    sum = sum * shrink + __builtin_exp(double{sink} - max);
    stats = {max, static_cast<float>(sum)};
  }
  if (sum == 0) stats = {};

  const auto& [out, lse, kept_stats] = call.outputs;
  const auto factor = static_cast<float>(sum == 0 ? 0 : shrink * problem.dropout.keep_scale / sum);
  write_row(out, entry.query_offset(out, head, i), values, problem.dim_v, factor);
  if (lse.given()) {
    *lse.at<float>(entry.query_offset(lse, head, i)) =
        sum == 0 ? -infinity : static_cast<float>(stats.max + __builtin_log(sum));
  }
  if (kept_stats.given()) {
    float* columns = kept_stats.at<float>(entry.query_offset(kept_stats, head, i));
    columns[0] = stats.max;
    columns[kept_stats.column_stride] = stats.sum;
  }
}

class Forward {
 public:
  Forward(const Call& call, const ForwardTask& task)
      : call_(call),
        problem_(call.problem),
        task_(task),
        entry_(*task.entry),
        grid_(entry_.queries(), problem_.group, forward_panel_rows),
        block_keys_(2 * grid_.rows() <= forward_panel_rows ? decode_block_keys : forward_block_keys),
        scores_(scratch_, problem_, entry_, grid_.rows(), block_keys_),
        kept_(scratch_, problem_.dropout, entry_.batch, grid_.rows(), block_keys_),
        k_rows_(scratch_, problem_.k, problem_.dim),
        v_rows_(scratch_, problem_.v, problem_.dim_v),
        k_(take_transposed(scratch_, block_keys_, problem_.dim)),
        v_(take_matrix<Word>(scratch_, words_for(block_keys_), problem_.dim_v)) {}

  void run() {
    start();
    const Interval blocks = keys_.tiles_touched(block_keys_);
    for (int32_t block = blocks.begin; block < blocks.end; ++block) {
      for (int32_t kv_head = task_.kv_heads.begin; kv_head < task_.kv_heads.end; ++kv_head) {
        attend_block(kv_head, part_of(keys_, block_keys_, block));
      }
    }
    for (int n = 0; n < panel_count(); ++n) finish(panels_[n]);
  }

 private:
  struct PanelState {
    SightedPanel sighted;
    Matrix<Word> q;
    Matrix<float> values;  // the weighted sums of v
    Floats* sums;          // each row's sum of weights, still spread over the lanes
    float* maxima;
  };

  int panel_count() const { return task_.kv_heads.size() * task_.panels.count; }

  void start() {
    const int rows = panel_count() * grid_.rows();
    const int padded_rows = round_up(grid_.rows(), lanes);
    const auto q = take_matrix<Word>(scratch_, rows, words_for(problem_.dim));
    const int pitch = pitch_for(problem_.dim_v);
    const Matrix<float> values{scratch_.take_zeros<float>(int64_t{rows} * pitch), pitch};
    auto* sums = scratch_.take_zeros<Floats>(rows);
    auto* maxima = scratch_.take<float>(panel_count() * padded_rows);
    // Unlike -inf, this can be subtracted from the score of a hidden pair.
    for (int n = 0; n < panel_count() * padded_rows; ++n) maxima[n] = -FLT_MAX;

    Rows q_rows(scratch_, problem_.q, problem_.dim);
    panels_ = scratch_.take<PanelState>(panel_count());
    for (int n = 0; n < panel_count(); ++n) {
      const int32_t kv_head = task_.kv_heads.begin + n / task_.panels.count;
      const Panel panel = grid_.panel(kv_head, task_.panels.first + n % task_.panels.count);
      const int first = n * grid_.rows();
      panels_[n] = {{problem_, entry_, panel},
                    q.from(first),
                    values.from(first),
                    sums + first,
                    maxima + n * padded_rows};
      keys_ = hull(keys_, aligned(panels_[n].sighted.any_sees & task_.keys));
      q_rows.list_queries(entry_, panel);
      pack_rows(q_rows, panels_[n].q);
    }
  }

  void attend_block(int32_t kv_head, Interval block) {
    PanelState* panels = panels_ + (kv_head - task_.kv_heads.begin) * task_.panels.count;
    bool packed = false;
    for (int n = 0; n < task_.panels.count; ++n) {
      const Tile tile = scores_.trim(panels[n].sighted, block);
      if (tile.keys.empty()) continue;
      if (!packed) pack_block(kv_head, block);
      packed = true;
      attend_tile(tile, tile.keys.begin - block.begin, panels[n]);
    }
  }

  void pack_block(int32_t kv_head, Interval block) {
    k_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    v_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    pack_transposed(k_rows_, k_);
    pack_stacked(v_rows_, v_);
  }

  // The tile starts at key `first` of the packed block.
  void attend_tile(const Tile& tile, int first, PanelState& state) {
    const Matrix<float> x = scores_.compute(tile, state.q, k_.from(0, first));
    kept_.draw(tile);
    float shrink[max_panel_rows];
    raise_maxima(tile, x, state.maxima, shrink);
    exponentiate(tile, x, state, shrink);
    multiply({.a = as_words(x),
              .b = v_.from(words_for(first)),
              .c = state.values,
              .rows = tile.rows(),
              .columns = problem_.dim_v,
              .depth = words_for(tile.columns()),
              .accumulates = true,
              .row_factors = shrink});
  }

  // `shrink` brings what each row has summed so far to its new maximum.
  static void raise_maxima(const Tile& tile, Matrix<float> x, float* maxima, float* shrink) {
    const int rows = tile.rows();
    const int columns = tile.columns();
    float found[max_panel_rows] = {};
    for (int row = 0; row < rows; ++row) {
      Floats max = splat(maxima[row]);
      for (int column = 0; column < columns; column += lanes)
        max = larger(load<Floats>(x[row] + column), max);
      found[row] = reduce(max, [](Floats a, Floats b) { return larger(a, b); });
    }
    for (int row = 0; row < rows; row += lanes) {
      store(shrink + row, exponential(load<Floats>(maxima + row) - load<Floats>(found + row)));
      store(maxima + row, load<Floats>(found + row));
    }
  }

  // Turns scores into weights, as operands. The sums take the weights before dropout.
  void exponentiate(const Tile& tile, Matrix<float> x, PanelState& state, const float* shrink) const {
    const int rows = tile.rows();
    const int columns = tile.columns();
    for (int row = 0; row < rows; ++row) {
      const Floats max = splat(state.maxima[row]);
      const KeptRow kept = kept_[row];
      float* scores = x[row];
      Floats sum{};
      for (int column = 0; column < columns; column += lanes) {
        const Floats weight = exponential(load<Floats>(scores + column) - max);
        sum += weight;
        store_operands(as_operands(scores) + column, kept(weight, column));
      }
      state.sums[row] = multiply_add(state.sums[row], splat(shrink[row]), sum);
    }
  }

  void finish(const PanelState& state) const {
    state.sighted.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const RowStats stats{state.maxima[row], sum_of(state.sums[row])};
      if (task_.partials == nullptr) {
        finish_row(call_, entry_, head, i, stats, state.values[row]);
      } else {
        float* partial = task_.partials + (int64_t{head} * entry_.queries() + i) * partial_floats(problem_);
        __builtin_memcpy(partial, state.values[row], round_up(problem_.dim_v, lanes) * sizeof(float));
        store(partial + problem_.dim_v, stats);
      }
    });
  }

  const Call& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const Entry& entry_;
  PanelGrid grid_;
  int block_keys_;
  Scratch scratch_;
  Scores scores_;
  Kept kept_;
  Rows k_rows_, v_rows_;
  Matrix<Word> k_, v_;  // the present block, transposed and stacked
  PanelState* panels_ = nullptr;
  Interval keys_;  // all that the task's panels see
};

inline void forward(const Call& call, const ForwardTask& task) { Forward(call, task).run(); }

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
    finish_row(call, entry, task.head, i, {max, static_cast<float>(sum)}, values);
  }
}

}  // namespace regard::cpu::REGARD_ISA
