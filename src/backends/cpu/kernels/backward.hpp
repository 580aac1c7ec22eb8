// Backward: five products a tile. With P the probabilities and dP = dout v', the scores have the gradient
//   dx = P * (dP - delta), and then dv = P' dout, dq = dx k, dk = dx' q.
// The factors `scale` and 1 / (1 - p) wait until the sums are written out.
#pragma once

#include "backends/cpu/kernels/dropout.hpp"
#include "backends/cpu/kernels/scores.hpp"
#include "backends/cpu/kernels/thin_products.hpp"

namespace regard::cpu::REGARD_ISA {

// The rows of q or dout in both forms that backward needs. With float32 operands the two are one.
struct PackedTwice {
  Matrix<Word> rows, stacked;

  static PackedTwice take(Scratch& scratch, int count, int columns) {
    const auto rows = take_matrix<Word>(scratch, count, words_for(columns));
    return {rows, paired ? take_matrix<Word>(scratch, count / 2, columns) : rows};
  }

  // `row` is even.
  PackedTwice from(int row) const { return {rows.from(row), stacked.from(words_for(row))}; }

  void pack(const Rows& source) const {
    pack_rows(source, rows);
    if (paired) pack_stacked(source, stacked);
  }
};

class Backward {
 public:
  Backward(const Call& call, const BackwardTask& task, Prefetcher& ahead)
      : call_(call),
        problem_(call.problem),
        task_(task),
        sums_(task.sums),
        entry_(*task.sums.entry),
        ahead_(ahead),
        grid_(entry_.queries(), problem_.group, backward_panel_rows),
        needs_dx_(task.needs_dx()),
        scores_(scratch_, problem_, entry_, grid_.rows(), block_keys),
        kept_(scratch_, problem_.dropout, entry_.batch, grid_.rows(), block_keys),
        k_rows_(scratch_, problem_.k, problem_.dim),
        v_rows_(scratch_, problem_.v, problem_.dim_v),
        k_transposed_(take_transposed(scratch_, block_keys, problem_.dim)),
        v_transposed_(take_transposed(scratch_, block_keys, problem_.dim_v)),
        k_stacked_(take_matrix<Word>(scratch_, words_for(block_keys), problem_.dim)),
        x_(take_matrix<float>(scratch_, grid_.rows(), block_keys)),
        dx_(take_matrix<float>(scratch_, grid_.rows(), block_keys)),
        restacked_(take_matrix<Word>(scratch_, paired ? words_for(grid_.rows()) : 0, block_keys)) {}
  Backward(const Backward&) = delete;
  Backward& operator=(const Backward&) = delete;
  virtual ~Backward() = default;

  // Keys rise and queries fall, as they do from task to task, so that every sum has one order.
  void run() {
    start();
    for (int32_t n = 0; n < task_.blocks.count; ++n) {
      const Interval block = task_.blocks[n] & keys_;
      const Interval next = task_.blocks[n + 1] & keys_;
      expect_k_and_v(ahead_, problem_, entry_, {sums_.kv_head, sums_.kv_head + 1}, next);
      differentiate_block(block, next);
    }
  }

  // The second pass takes the same walk, and overrides what is packed and what is done with a tile.
 protected:
  static constexpr int block_keys = backward_block_keys;

  struct RowTerms {
    float max, inverse_sum, delta;
  };

  struct PanelState {
    BoundedPanel bounded;
    PackedTwice q, dout;
    RowTerms* terms;
    int64_t first_dq_row;
  };

  int panel_rows() const { return round_up(grid_.rows(), 2); }

  void start() {
    const int count = task_.panels.count;
    const int rows = panel_rows();
    const auto q = PackedTwice::take(scratch_, count * rows, problem_.dim);
    const auto dout = PackedTwice::take(scratch_, count * rows, problem_.dim_v);
    auto* terms = scratch_.take<RowTerms>(count * rows);
    Rows q_rows(scratch_, problem_.q, problem_.dim);
    Rows dout_rows(scratch_, call_.gradients.dout, problem_.dim_v);
    panels_ = scratch_.take<PanelState>(count);
    for (int n = 0; n < count; ++n) {
      const int64_t number = task_.panels.first + n;
      panels_[n] = {{problem_, entry_, grid_.panel(sums_.kv_head, number)},
                    q.from(n * rows),
                    dout.from(n * rows),
                    terms + n * rows,
                    number * grid_.rows()};
      const Interval seen = aligned(panels_[n].bounded.any_sees & task_.keys);
      keys_ = hull(keys_, seen);
      if (!seen.empty()) pack_panel(panels_[n], q_rows, dout_rows);
    }
  }

  virtual void pack_panel(const PanelState& state, Rows& q_rows, Rows& dout_rows) {
    const Panel& panel = state.bounded.panel;
    q_rows.list_queries(entry_, panel);
    dout_rows.list_queries(entry_, panel);
    panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const RowStats stats = entry_.stats(call_.outputs.stats, head, i);
      if (stats.sum == 0) {  // it sees nothing, and may be padding that holds NaN
        q_rows.replace_by_zeros(row);
        dout_rows.replace_by_zeros(row);
      }
      state.terms[row] = {stats.max, stats.sum == 0 ? 0 : 1 / stats.sum,
                          task_.deltas[entry_.row_number(problem_.heads, head, i)]};
    });
    state.q.pack(q_rows);
    state.dout.pack(dout_rows);
  }

  void differentiate_block(Interval block, Interval next_block) {
    bool packed = false;
    for (int n = task_.panels.count - 1; n >= 0; --n) {
      const Tile tile = scores_.trim(panels_[n].bounded, block);
      if (tile.keys.empty()) continue;
      scores_.expect(panels_[(n > 0 ? n : task_.panels.count) - 1].bounded, n > 0 ? block : next_block,
                     ahead_);
      if (!packed) pack_block(block);
      packed = true;
      differentiate_tile(tile, tile.keys.begin - block.begin, panels_[n]);
    }
  }

  virtual void pack_block(Interval block) {
    k_rows_.list_keys(problem_.paging, entry_, sums_.kv_head, block);
    if (!entry_.decodes(problem_) || call_.operation == Operation::second)
      pack_transposed(k_rows_, k_transposed_);
    if (sums_.dq != nullptr) pack_stacked(k_rows_, k_stacked_);
    if (!needs_dx_ && call_.operation == Operation::backward) return;
    v_rows_.list_keys(problem_.paging, entry_, sums_.kv_head, block);
    pack_transposed(v_rows_, v_transposed_);
  }

  // The tile starts at key `first` of the packed block.
  virtual void differentiate_tile(const Tile& tile, int first, const PanelState& state) {
    if (task_.dbias.row_stride != 0) expect_bias_sums(tile);
    recompute_scores(tile, first, state);
    kept_.draw(tile);
    if (needs_dx_) dot_values(tile, state, v_transposed_.from(0, first), dx_);
    differentiate_softmax(tile, x_, state.terms);
    if (sums_.dv != nullptr) add_to_keys(tile, x_, state.dout.stacked, sums_.dv, problem_.dim_v);
    if (task_.dbias.data != nullptr) add_to_bias(tile, dx_);
    if (task_.drelative_bias != nullptr) add_to_relative_bias(tile);
    if (!task_.needs_ds()) return;

    if (delays_rounding()) {
      scores_.pull_back(tile, dx_, task_.dscore_floats);
      if (paired) round_dx(tile);
    }
    if (sums_.dk != nullptr) add_to_keys(tile, dx_, state.q.stacked, sums_.dk, problem_.dim);
    if (sums_.dq != nullptr) add_to_dq(tile, state, dx_, k_stacked_.from(words_for(first)));
  }

  void dot_values(const Tile& tile, const PanelState& state, Matrix<Word> transposed,
                  Matrix<float> dp) const {
    multiply({.a = state.dout.rows,
              .b = transposed,
              .c = dp,
              .rows = tile.rows(),
              .columns = tile.columns(),
              .depth = words_for(problem_.dim_v),
              .scale = problem_.dropout.keep_scale},
             ahead_);
  }

  void add_to_dq(const Tile& tile, const PanelState& state, Matrix<float> weights,
                 Matrix<Word> stacked) const {
    multiply({.a = as_words(weights),
              .b = stacked,
              .c = Matrix<float>{sums_.dq, pitch_for(problem_.dim)}.from(state.first_dq_row),
              .rows = tile.rows(),
              .columns = problem_.dim,
              .depth = words_for(tile.columns()),
              .accumulates = true},
             ahead_);
  }

  // It uses the same product as forward did, so that the scores have the same bits.
  void recompute_scores(const Tile& tile, int first, const PanelState& state) {
    if (entry_.decodes(problem_)) {
      const Strip keys{k_rows_.addresses() + first, 0, tile.columns(), problem_.dim, problem_.k.dtype};
      dot_keys(state.q.rows, tile.rows(), keys, problem_.scale, x_, ahead_);
    } else {
      multiply(scores_.product(tile, state.q.rows, k_transposed_.from(0, first), x_), ahead_);
    }
    scores_.complete(tile, x_);
  }

  // Whether dx is needed in float32 before it becomes an operand.
  bool delays_rounding() const {
    return scores_.is_nonlinear() || task_.dbias.data != nullptr || task_.drelative_bias != nullptr;
  }

  // Turns scores into the probabilities that dropout keeps, as operands, and dP into dx.
  void differentiate_softmax(const Tile& tile, Matrix<float> x, const RowTerms* terms) const {
    const int rows = tile.rows();
    const int columns = tile.columns();
    const bool needs_dx = needs_dx_;
    const bool stays_float = delays_rounding();
    for (int row = 0; row < rows; ++row) {
      const auto [max, inverse_sum, delta] = terms[row];
      const KeptRow kept = kept_[row];
      float* scores = x[row];
      float* gradients = dx_[row];
      for (int column = 0; column < columns; column += lanes) {
        const Floats p = exponential(load<Floats>(scores + column) - max) * inverse_sum;
        store_operands(as_operands(scores) + column, kept(p, column));
        if (!needs_dx) continue;
        // A hidden value is finite, but its product with dout need not be.
        const Floats dx = p != 0 ? p * (kept(load<Floats>(gradients + column), column) - delta) : Floats{};
        if (stays_float) {
          store(gradients + column, dx);
        } else {
          store_operands(as_operands(gradients) + column, dx);
        }
      }
    }
  }

  void round_dx(const Tile& tile) const {
    for (int row = 0; row < tile.rows(); ++row) {
      for (int column = 0; column < tile.columns(); column += lanes)
        store_operands(as_operands(dx_[row]) + column, load<Floats>(dx_[row] + column));
    }
  }

  void expect_bias_sums(const Tile& tile) const {
    const auto [heads, queries] = tile.panel;
    for (int32_t head = heads.begin; head < heads.end; ++head) {
      ahead_.expect(task_.dbias.at(head, queries.begin, tile.keys.begin),
                    tile.columns() * int64_t{sizeof(float)}, queries.size(),
                    task_.dbias.row_stride * int64_t{sizeof(float)});
    }
  }

  // The sums may be the caller's own, so nothing beyond the tile's keys is touched.
  void add_to_bias(const Tile& tile, Matrix<float> gradients) const {
    const BiasSums& dbias = task_.dbias;
    // Rows that share a sum are added up first, which keeps the chain of roundings short.
    const int together = dbias.row_stride == 0 ? tile.panel.queries.size() : 1;
    const int columns = tile.columns();
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      if (together > 1 && i != tile.panel.queries.begin) return;
      const Matrix<float> dx = gradients.from(row);
      float* sums = dbias.at(head, i, tile.keys.begin);
      in_column_groups<lanes>(columns, [=](int column, int count) __attribute__((always_inline)) {
        auto part = load<Floats>(dx[0] + column);
        for (int n = 1; n < together; ++n) part += load<Floats>(dx[n] + column);
        store_floats(sums + column, load_floats(sums + column, count) + part, count);
      });
    });
  }

  void add_to_relative_bias(const Tile& tile) const {
    for_each_head(problem_, tile, dx_, [&](const Diagonals& diagonals) {
      float sums[Diagonals::capacity] = {};
      // In this order a load seldom straddles two stores that are still under way.
      for (int phase = 0; phase < lanes; ++phase) {
        for (int row = phase; row < diagonals.rows; row += lanes) {
          const float* dx = diagonals.tile[row];
          update_row(sums + diagonals.first_of(row), tile.columns(),
                     [&](Floats sum, int column) { return sum + load<Floats>(dx + column); });
        }
      }
      for (int n = 0; n < diagonals.count; ++n)
        task_.drelative_bias->add(entry_.batch, diagonals.head, diagonals.first_place + n, sums[n]);
    });
  }

  // sums[key] += the tile's column of `weights`, times the panel's rows of q or dout.
  void add_to_keys(const Tile& tile, Matrix<float> weights, Matrix<Word> stacked, float* sums,
                   int dim) const {
    multiply({.a = restack(tile, weights),
              .a_transposed = true,
              .b = stacked,
              .c = Matrix<float>{sums, pitch_for(dim)}.from(tile.keys.begin),
              .rows = tile.columns(),
              .columns = dim,
              .depth = words_for(tile.rows()),
              .accumulates = true},
             ahead_);
  }

  // Pairs a tile's operands by queries, not by keys.
  Matrix<Word> restack(const Tile& tile, Matrix<float> weights) const {
    if constexpr (paired) {
      const int rows = tile.rows();
      for (int row = 0; row < rows; row += 2) {
        pair_rows(as_operands(weights[row]), row + 1 < rows ? as_operands(weights[row + 1]) : nullptr,
                  tile.columns(), restacked_[row / 2]);
      }
      return restacked_;
    }
    return as_words(weights);
  }

  const Call& call_;
  const Problem& problem_;
  const BackwardTask& task_;
  const HeadSums& sums_;
  const Entry& entry_;
  Prefetcher& ahead_;
  PanelGrid grid_;
  bool needs_dx_;

  Scratch scratch_;
  Scores scores_;
  Kept kept_;
  Rows k_rows_, v_rows_;
  Matrix<Word> k_transposed_, v_transposed_, k_stacked_;  // the present block
  Matrix<float> x_, dx_;
  Matrix<Word> restacked_;
  PanelState* panels_ = nullptr;
  Interval keys_;  // all that the task's panels see
};

}  // namespace regard::cpu::REGARD_ISA
