// Forward mode, in one walk over the keys with six products a tile; see semantics/tangents.hpp.
#pragma once

#include "backends/cpu/kernels/score_tangents.hpp"
#include "backends/cpu/kernels/softmax.hpp"

namespace regard::cpu::REGARD_ISA {

class Tangent {
 public:
  Tangent(const Call& call, const ForwardTask& task, Prefetcher& ahead)
      : problem_(call.problem),
        tangents_(call.tangents),
        task_(task),
        entry_(*task.entry),
        ahead_(ahead),
        grid_(entry_.queries(), problem_.group, forward_panel_rows(problem_)),
        scores_(scratch_, problem_, entry_, grid_.rows(), block_keys),
        score_tangents_(scratch_, call, entry_, grid_.rows(), block_keys),
        kept_(scratch_, problem_.dropout, entry_.batch, grid_.rows(), block_keys),
        k_rows_(scratch_, problem_.k, problem_.dim),
        v_rows_(scratch_, problem_.v, problem_.dim_v),
        tv_rows_(scratch_, tangents_.tv, problem_.dim_v),
        k_(take_transposed(scratch_, block_keys, problem_.dim)),
        v_(take_matrix<Word>(scratch_, words_for(block_keys), problem_.dim_v)),
        tv_(take_matrix<Word>(scratch_, words_for(block_keys), problem_.dim_v)),
        x_(take_matrix<float>(scratch_, grid_.rows(), block_keys)) {}

  void run() {
    for (int32_t kv_head = task_.kv_heads.begin; kv_head < task_.kv_heads.end; ++kv_head) {
      Scratch scratch;
      auto* panels = scratch.take<State>(task_.panels.count);
      for (int n = 0; n < task_.panels.count; ++n)
        panels[n] = start(scratch, grid_.panel(kv_head, task_.panels.first + n));
      for (int32_t n = 0; n < task_.blocks.count; ++n) follow_block(kv_head, task_.blocks[n], panels);
      for (int n = 0; n < task_.panels.count; ++n) finish(panels[n]);
    }
  }

 private:
  static constexpr int block_keys = prefill_block_keys;

  struct State {
    BoundedPanel bounded;
    Matrix<Word> q, tq;
    Matrix<float> out, tout;  // not yet divided by the sum of weights
    RunningMean* rows;
  };

  State start(Scratch& scratch, const Panel& panel) const {
    const auto packed = [&](const View& view) {
      const auto words = take_matrix<Word>(scratch, panel.rows(), words_for(problem_.dim));
      if (!view.given()) return words;
      Scratch brief;
      Rows rows(brief, view, problem_.dim);
      rows.list_queries(entry_, panel);
      pack_rows(rows, words);
      return words;
    };
    const auto zeros = [&] {
      const auto sums = take_matrix<float>(scratch, panel.rows(), problem_.dim_v);
      clear_rows(sums, panel.rows());
      return sums;
    };
    const State state{{problem_, entry_, panel},
                      packed(problem_.q),
                      packed(tangents_.tq),
                      zeros(),
                      zeros(),
                      scratch.take<RunningMean>(panel.rows())};
    panel.for_each_row([&](int row, int32_t head, int32_t i) {
      state.rows[row] = RunningMean::of_sink(sink_of(problem_, entry_, head, i), tsink_of(tangents_, head));
    });
    return state;
  }

  void follow_block(int32_t kv_head, Interval block, const State* panels) {
    bool packed = false;
    for (int n = 0; n < task_.panels.count; ++n) {
      const Tile tile = scores_.trim(panels[n].bounded, block);
      if (tile.keys.empty()) continue;
      if (!packed) pack_block(kv_head, block);
      packed = true;
      follow_tile(tile, tile.keys.begin - block.begin, panels[n]);
    }
  }

  void pack_block(int32_t kv_head, Interval block) {
    k_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    pack_transposed(k_rows_, k_);
    score_tangents_.pack_block(kv_head, block);
    const auto stack = [&](Rows& rows, Matrix<Word> to) {
      rows.list_keys(problem_.paging, entry_, kv_head, block);
      pack_stacked(rows, to);
    };
    stack(v_rows_, v_);
    if (tv_rows_.given()) stack(tv_rows_, tv_);
  }

  // The tile starts at key `first` of the packed block.
  void follow_tile(const Tile& tile, int first, const State& state) {
    multiply(scores_.product(tile, state.q, k_.from(0, first), x_), ahead_);
    scores_.complete(tile, x_);
    score_tangents_.compute(tile, first, state.q, state.tq, k_, scores_, ahead_);
    kept_.draw(tile);
    for (int row = 0; row < tile.rows(); ++row) weigh(row, tile.columns(), state);

    const auto add_product = [&](Matrix<float> sums, Matrix<float> weights, Matrix<Word> values) {
      multiply({.a = as_words(weights),
                .b = values.from(words_for(first)),
                .c = sums,
                .rows = tile.rows(),
                .columns = problem_.dim_v,
                .depth = words_for(tile.columns()),
                .accumulates = true},
               ahead_);
    };
    add_product(state.out, x_, v_);
    add_product(state.tout, score_tangents_.tx(), v_);
    if (tv_rows_.given()) add_product(state.tout, x_, tv_);
  }

  // Turns a row's scores and their tangents into weights and theirs, as operands, and rescales its sums.
  void weigh(int row, int columns, const State& state) const {
    RunningMean& running = state.rows[row];
    float* x = x_[row];
    float* tx = score_tangents_.tx()[row];
    Floats tops = splat(running.max);
    for (int column = 0; column < columns; column += lanes) tops = larger(load<Floats>(x + column), tops);
    const float max = reduce(tops, [](Floats a, Floats b) { return larger(a, b); });
    const float shrink = exponential(splat(running.max - max))[0];
    running.max = max;

    Floats sum{};
    Floats moment{};
    update_row(tx, columns, [&](Floats tangent, int column) {
      const Floats weight = exponential(load<Floats>(x + column) - max);
      store(x + column, weight);
      tangent = weight != 0 ? tangent : Floats{};
      sum += weight;
      moment = multiply_add(weight, tangent, moment);
      return tangent;
    });
    const float drift = running.add(shrink, sum_of(sum), sum_of(moment));
    update_row(state.tout[row], problem_.dim_v, [&](Floats tout, int column) {
      const auto out = load<Floats>(state.out[row] + column);
      store(state.out[row] + column, out * shrink);
      return (tout - out * drift) * shrink;
    });
    const KeptRow kept = kept_[row];
    for (int column = 0; column < columns; column += lanes) {
      const Floats weight = kept(load<Floats>(x + column), column);
      store_operands(as_operands(tx) + column, weight * (load<Floats>(tx + column) - running.mean));
      store_operands(as_operands(x) + column, weight);
    }
  }

  void finish(const State& state) const {
    state.bounded.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const RunningMean& running = state.rows[row];
      write_row(tangents_.tout, entry_.query_offset(tangents_.tout, head, i), state.tout[row], problem_.dim_v,
                running.reciprocal_sum() * problem_.dropout.keep_scale);
      *tangents_.tlse.at<float>(entry_.query_offset(tangents_.tlse, head, i)) = running.mean;
    });
  }

  const Problem& problem_;
  const Tangents& tangents_;
  const ForwardTask& task_;
  const Entry& entry_;
  Prefetcher& ahead_;
  PanelGrid grid_;
  Scratch scratch_;
  Scores scores_;
  ScoreTangents score_tangents_;
  Kept kept_;
  Rows k_rows_, v_rows_, tv_rows_;
  Matrix<Word> k_, v_, tv_;  // the present block, transposed and stacked
  Matrix<float> x_;
};

}  // namespace regard::cpu::REGARD_ISA
