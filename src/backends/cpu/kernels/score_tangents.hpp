// The tangents of a tile's scores.
#pragma once

#include "backends/cpu/kernels/scores.hpp"
#include "semantics/tangents.hpp"

namespace regard::cpu::REGARD_ISA {

inline float tsink_of(const Tangents& tangents, int32_t head) {
  return tangents.tsinks.given() ? tangents.tsinks.load(tangents.tsinks.offset(0, head)) : 0;
}

inline void clear_rows(Matrix<float> matrix, int rows) {
  __builtin_memset(matrix.data, 0, rows * matrix.pitch * sizeof(float));
}

class ScoreTangents {
 public:
  ScoreTangents(Scratch& scratch, const Call& call, const Entry& entry, int rows, int columns)
      : problem_(call.problem),
        entry_(entry),
        has_tq_(call.tangents.tq.given()),
        tk_rows_(scratch, call.tangents.tk, problem_.dim),
        tbias_(scratch, call.tangents.tbias, columns),
        tk_(take_transposed(scratch, columns, problem_.dim)),
        ts_(take_matrix<float>(scratch, rows, columns)),
        tx_(take_matrix<float>(scratch, rows, columns)) {}

  void pack_block(int32_t kv_head, Interval block) {
    if (!tk_rows_.given()) return;
    tk_rows_.list_keys(problem_.paging, entry_, kv_head, block);
    pack_transposed(tk_rows_, tk_);
  }

  // Makes the tangents of the tile last completed, which starts at key `first` of `k`, the transposed block.
  void compute(const Tile& tile, int first, Matrix<Word> q, Matrix<Word> tq, Matrix<Word> k,
               const Scores& scores, Prefetcher& ahead) {
    const auto add_product = [&](Matrix<Word> rows, Matrix<Word> keys) {
      Product product = scores.product(tile, rows, keys.from(0, first), ts_);
      product.accumulates = true;
      multiply(product, ahead);
    };
    clear_rows(ts_, tile.rows());
    if (has_tq_) add_product(tq, k);
    if (tk_rows_.given()) add_product(q, tk_);
    const Matrix<float> tanhs = scores.tanhs();
    for (int row = 0; row < tile.rows(); ++row) {
      update_row(ts_[row], tile.columns(), [&](Floats dot, int column) {
        const Floats ts = dot * problem_.scale;
        store(tx_[row] + column, tanhs.data != nullptr
                                     ? ts * cap_derivative<VectorMath>(load<Floats>(tanhs[row] + column))
                                     : ts);
        return ts;
      });
    }
    if (tbias_.given())
      update_with_pairs(tx_, tile, entry_, tbias_, [](Floats& tx, Floats tbias) { tx += tbias; });
  }

  // The tangents of the scaled dot products, and of the scores. A hidden pair's may be anything.
  Matrix<float> ts() const { return ts_; }
  Matrix<float> tx() const { return tx_; }
  const Rows& tk_rows() const { return tk_rows_; }

 private:
  const Problem& problem_;
  const Entry& entry_;
  bool has_tq_;
  Rows tk_rows_, tbias_;
  Matrix<Word> tk_;
  Matrix<float> ts_, tx_;
};

}  // namespace regard::cpu::REGARD_ISA
