// With P the probabilities, and dP[j] = kept[j] * dot(dout, v[j]), a query's scores have the gradient
//   dx[j] = P[j] * (dP[j] - dot(P, dP) + dlse),
// and the sink is one more key whose dP is 0. Every sum runs in an order that no thread count changes.
#include "backends/reference/head.hpp"
#include "backends/reference/parallel.hpp"
#include "backends/reference/passes.hpp"
#include "semantics/tangents.hpp"
#include "semantics/views.hpp"

namespace regard::reference {
namespace {

// A gradient that is summed over the axes along which its tensor repeats.
class SummedGradient {
 public:
  SummedGradient(const View& view, Shape shape)
      : view_(view),
        shape_(shape),
        sums_(view.given() ? count_of(shape) / greater(shape.columns, 1) : 0, shape.columns) {}

  // Taking each index modulo its size sends all of a broadcast axis to element 0.
  void add(int32_t batch, int32_t head, int64_t row, int32_t column, double term) {
    if (!view_.given()) return;
    const int64_t plane = int64_t{batch % shape_.batch} * shape_.heads + head % shape_.heads;
    sums_[plane * shape_.rows + row % shape_.rows][column % shape_.columns] += term;
  }

  void store() const {
    int64_t row = 0;
    for_each_row(view_, shape_, [&](int64_t first) { store_row(view_, first, sums_[row++]); });
  }

 private:
  const View& view_;
  Shape shape_;
  Matrix<double> sums_;
};

struct KeyGradients {
  Matrix<double> dk, dv;
};

class Backward {
 public:
  Backward(const Operands& call, int threads)
      : problem_(call.problem),
        gradients_(call.gradients),
        tangents_(call.tangents),
        threads_(threads),
        dbias_(gradients_.dbias, gradients_.bias_shape),
        drelative_bias_(gradients_.drelative_bias, extent_of(argument_named("drelative_bias"), call)),
        dscore_floats_(gradients_.dscore_floats, {.rows = problem_.score_function.float_count}),
        dsinks_(gradients_.dsinks, {.heads = problem_.heads}) {}

  void run() {
    // Padding is never written again, so it keeps these zeros.
    fill(gradients_.dq, shape_along(problem_, problem_.queries, problem_.heads, problem_.dim), 0);
    fill(gradients_.dk, shape_along(problem_, problem_.keys, problem_.kv_heads, problem_.dim), 0);
    fill(gradients_.dv, shape_along(problem_, problem_.keys, problem_.kv_heads, problem_.dim_v), 0);

    const bool has_queries = problem_.heads > 0 && problem_.queries.capacity > 0;
    for (int32_t batch = 0; has_queries && batch < problem_.batch; ++batch) {
      const Entry entry(problem_, batch);
      for (int32_t kv_head = 0; kv_head < problem_.kv_heads; ++kv_head) run_group(entry, kv_head);
    }
    for (const SummedGradient* sums : {&dbias_, &drelative_bias_, &dscore_floats_, &dsinks_}) sums->store();
  }

 private:
  bool is_second() const { return tangents_.tout.given(); }

  void run_group(const Entry& entry, int32_t kv_head) {
    const Span keys = entry.sequence.keys;
    const KeysAndValues kv(problem_, tangents_, entry, kv_head);
    KeyGradients sums{{keys.length, problem_.dim}, {keys.length, problem_.dim_v}};
    for (int32_t member = 0; member < problem_.group; ++member) {
      run_head(Head(problem_, tangents_, entry, kv, kv_head * problem_.group + member), sums);
    }
    for (int32_t j = 0; j < keys.length; ++j) {
      store_row(gradients_.dk, gradients_.dk.offset(entry.batch, kv_head, keys.first_row + j), sums.dk[j]);
      store_row(gradients_.dv, gradients_.dv.offset(entry.batch, kv_head, keys.first_row + j), sums.dv[j]);
    }
  }

  void run_head(const Head& head, KeyGradients& sums) {
    const int64_t dims = problem_.dim + problem_.dim_v;
    Matrix<Pair> pairs(head.block_size(), head.keys());
    Matrix<double> dout(head.queries(), problem_.dim_v);
    Matrix<double> dq(head.queries(), problem_.dim);
    std::vector<double> dsink(head.queries());
    for_each_block(head, [&](Interval block) {
      parallel_for(block.size(), head.keys() * dims, threads_, [&](int32_t n) {
        const int32_t i = block.begin + n;
        load_row(gradients_.dout, head.offset_in(gradients_.dout, i), dout[i]);
        dsink[i] = differentiate_query(head, i, dout[i], pairs[n], dq[i]);
        store_row(gradients_.dq, head.offset_in(gradients_.dq, i), dq[i]);
      });
      parallel_for(head.keys(), block.size() * dims, threads_, [&](int32_t j) {
        for (int32_t i = block.begin; i < block.end; ++i) {
          const Pair& pair = pairs[i - block.begin][j];
          if (!pair.visible) continue;
          add_term(sums.dk[j], pair, head.q(i), head.tq(i));
          add_scaled(sums.dv[j], (is_second() ? pair.tprobability : pair.probability) * pair.kept, dout[i]);
        }
      });
      for (int32_t i = block.begin; i < block.end; ++i) add_to_terms(head, i, pairs[i - block.begin]);
    });
    dsinks_.add(0, head.index(), 0, 0, std::accumulate(dsink.begin(), dsink.end(), 0.0));
  }

  void add_to_terms(const Head& head, int32_t i, std::span<const Pair> pairs) {
    const int32_t batch = head.entry().batch;
    for (int32_t j = 0; j < head.keys(); ++j) {
      const Pair& pair = pairs[j];
      if (!pair.visible) continue;
      dbias_.add(batch, head.index(), i, j, is_second() ? pair.tdx : pair.dx);
      drelative_bias_.add(batch, head.index(), problem_.relative_place(i, j), 0, pair.dx);
      if (!gradients_.dscore_floats.given()) continue;
      head.back_through_function(
          i, j, pair.df, [&](int32_t element, float term) { dscore_floats_.add(0, 0, element, 0, term); });
    }
  }

  // Fills in query i's pairs and its dq, and returns its share of the sink's gradient.
  double differentiate_query(const Head& head, int32_t i, std::span<const double> dout, std::span<Pair> pairs,
                             std::span<double> dq) const {
    const Softmax softmax = head.attend(i, pairs);
    if (softmax.sum == 0) return 0;

    const double tlse = is_second() ? head.follow_tangents(i, softmax, pairs) : 0;
    double delta = -load_element(gradients_.dlse, head.offset_in(gradients_.dlse, i));
    double tdelta = 0;
    for (int32_t j = 0; j < head.keys(); ++j) {
      Pair& pair = pairs[j];
      if (!pair.visible) continue;
      // dx and tdx hold dP and its tangent until the deltas are known.
      pair.dx = pair.kept * dot(dout, head.v(j));
      pair.tdx = is_second() ? pair.kept * dot(dout, head.tv(j)) : 0;
      delta += pair.probability * pair.dx;
      tdelta += pair.tprobability * pair.dx + pair.probability * pair.tdx;
    }
    for (int32_t j = 0; j < head.keys(); ++j) {
      Pair& pair = pairs[j];
      if (!pair.visible) continue;
      pair.tds = pair.tdx = pair.tprobability * (pair.dx - delta) + pair.probability * (pair.tdx - tdelta);
      pair.ds = pair.dx = pair.probability * (pair.dx - delta);
      if (problem_.softcap != 0)
        back_through_cap<ScalarMath>(pair.tanh, problem_.softcap, pair.ts, pair.ds, pair.tds);
      pair.df = pair.ds;
      if (problem_.score_function.given())
        pair.ds = head.back_through_function(i, j, pair.df, [](int32_t, float) {});
      add_term(dq, pair, head.k(j), is_second() ? head.tk(j) : head.k(j));
    }
    return -softmax.sink_probability *
           (is_second() ? second_sink_delta(head.tsink(), tlse, delta, tdelta) : delta);
  }

  // Adds a pair's share of dq or dk, from the other side's row and that row's tangent.
  void add_term(std::span<double> sum, const Pair& pair, std::span<const double> row,
                std::span<const double> trow) const {
    add_scaled(sum, problem_.scale * pair.ds, is_second() ? trow : row);
    if (is_second()) add_scaled(sum, problem_.scale * pair.tds, row);
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const Tangents& tangents_;
  int threads_;
  SummedGradient dbias_, drelative_bias_, dscore_floats_, dsinks_;
};

}  // namespace

void backward(const Operands& call, int threads) { Backward(call, threads).run(); }

}  // namespace regard::reference
