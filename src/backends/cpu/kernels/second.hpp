// The second pass: backward's walk, with ten products a tile; see semantics/tangents.hpp.
#pragma once

#include "backends/cpu/kernels/backward.hpp"
#include "backends/cpu/kernels/deltas.hpp"

namespace regard::cpu::REGARD_ISA {

class Second final : public Backward {
 public:
  Second(const Call& call, const BackwardTask& task, Prefetcher& ahead)
      : Backward(call, task, ahead),
        score_tangents_(scratch_, call, entry_, grid_.rows(), block_keys),
        tq_rows_(scratch_, call.tangents.tq, problem_.dim),
        tv_rows_(scratch_, call.tangents.tv, problem_.dim_v),
        tq_(PackedTwice::take(scratch_, task.panels.count * panel_rows(), problem_.dim)),
        tk_stacked_(take_matrix<Word>(scratch_, words_for(block_keys), problem_.dim)),
        tv_transposed_(take_transposed(scratch_, block_keys, problem_.dim_v)),
        tdx_(take_matrix<float>(scratch_, grid_.rows(), block_keys)),
        deltas_(scratch_.take<Deltas>(task.panels.count * panel_rows())) {}

 private:
  int first_row_of(const PanelState& state) const {
    return static_cast<int>(&state - panels_) * panel_rows();
  }
  bool has_tk() const { return score_tangents_.tk_rows().given(); }

  void pack_panel(const PanelState& state, Rows& q_rows, Rows& dout_rows) override {
    Backward::pack_panel(state, q_rows, dout_rows);
    const Panel& panel = state.bounded.panel;
    for_each_deltas(call_, entry_, panel, [&](int row, int32_t, int32_t, const Deltas& deltas) {
      deltas_[first_row_of(state) + row] = deltas;
    });
    if (!tq_rows_.given()) return;
    tq_rows_.list_queries(entry_, panel);
    for (int row = 0; row < panel.rows(); ++row) {
      if (state.terms[row].inverse_sum == 0) tq_rows_.replace_by_zeros(row);
    }
    tq_.from(first_row_of(state)).pack(tq_rows_);
  }

  void pack_block(Interval block) override {
    Backward::pack_block(block);
    score_tangents_.pack_block(sums_.kv_head, block);
    if (has_tk() && sums_.dq != nullptr) pack_stacked(score_tangents_.tk_rows(), tk_stacked_);
    if (!tv_rows_.given()) return;
    tv_rows_.list_keys(problem_.paging, entry_, sums_.kv_head, block);
    pack_transposed(tv_rows_, tv_transposed_);
  }

  void differentiate_tile(const Tile& tile, int first, const PanelState& state) override {
    const PackedTwice tq = tq_.from(first_row_of(state));
    recompute_scores(tile, first, state);
    score_tangents_.compute(tile, first, state.q.rows, tq.rows, k_transposed_, scores_, ahead_);
    kept_.draw(tile);
    dot_values(tile, state, v_transposed_.from(0, first), dx_);
    if (tv_rows_.given()) {
      dot_values(tile, state, tv_transposed_.from(0, first), tdx_);
    } else {
      clear_rows(tdx_, tile.rows());
    }
    for (int row = 0; row < tile.rows(); ++row) differentiate_row(row, tile.columns(), state);
    if (sums_.dv != nullptr) add_to_keys(tile, x_, state.dout.stacked, sums_.dv, problem_.dim_v);
    if (task_.dbias.data != nullptr) add_to_bias(tile, tdx_);

    for (int row = 0; row < tile.rows(); ++row) round_row(row, tile.columns());
    if (sums_.dk != nullptr) add_to_keys(tile, tdx_, state.q.stacked, sums_.dk, problem_.dim);
    if (sums_.dk != nullptr && tq_rows_.given()) add_to_keys(tile, dx_, tq.stacked, sums_.dk, problem_.dim);
    if (sums_.dq != nullptr) add_to_dq(tile, state, tdx_, k_stacked_.from(words_for(first)));
    if (sums_.dq != nullptr && has_tk()) add_to_dq(tile, state, dx_, tk_stacked_.from(words_for(first)));
  }

  // Turns scores into the tP that dropout keeps, as operands, and dP and its tangent into dx and tdx.
  void differentiate_row(int row, int columns, const PanelState& state) const {
    const RowTerms terms = state.terms[row];
    const Deltas deltas = deltas_[first_row_of(state) + row];
    const KeptRow kept = kept_[row];
    for (int column = 0; column < columns; column += lanes) {
      const auto at = [&](Matrix<float> tile) { return load<Floats>(tile[row] + column); };
      const Floats p = exponential(at(x_) - terms.max) * terms.inverse_sum;
      const auto weighted = [&](Floats factor) { return p != 0 ? p * factor : Floats{}; };
      const Floats centred = at(score_tangents_.tx()) - deltas.tlse;
      const Floats dp = kept(at(dx_), column) - deltas.delta;
      store(tdx_[row] + column, weighted(centred * dp + (kept(at(tdx_), column) - deltas.tdelta)));
      store(dx_[row] + column, weighted(dp));
      store_operands(as_operands(x_[row]) + column, kept(weighted(centred), column));
    }
  }

  // Takes dx and tdx back through the cap, and makes them operands.
  void round_row(int row, int columns) const {
    const Matrix<float> tanhs = scores_.tanhs();
    for (int column = 0; column < columns; column += lanes) {
      const auto at = [&](Matrix<float> tile) { return load<Floats>(tile[row] + column); };
      Floats dx = at(dx_);
      Floats tdx = at(tdx_);
      if (tanhs.data != nullptr) {
        const auto if_visible = [visible = (dx != 0) | (tdx != 0)](Floats x) {
          return visible ? x : Floats{};
        };
        back_through_cap<VectorMath>(if_visible(at(tanhs)), problem_.softcap,
                                     if_visible(at(score_tangents_.ts())), dx, tdx);
      }
      store_operands(as_operands(dx_[row]) + column, dx);
      store_operands(as_operands(tdx_[row]) + column, tdx);
    }
  }

  ScoreTangents score_tangents_;
  Rows tq_rows_, tv_rows_;
  PackedTwice tq_;  // of all panels
  Matrix<Word> tk_stacked_, tv_transposed_;
  Matrix<float> tdx_;
  Deltas* deltas_;
};

}  // namespace regard::cpu::REGARD_ISA
