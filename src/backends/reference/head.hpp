// One head of one sequence, and the softmax of each of its queries.
#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "backends/reference/matrix.hpp"
#include "semantics/score_evaluation.hpp"
#include "semantics/segments.hpp"

namespace regard::reference {

// One batch entry: where its tokens lie, and which of them see each other by segment and position.
struct Entry {
  Entry(const Problem& problem, int32_t batch);

  int32_t batch;
  Sequence sequence;
  std::vector<SegmentToken> queries, keys;  // filled in only with segment ids
};

struct KeysAndValues {
  KeysAndValues(const Problem& problem, const Tangents& tangents, const Entry& entry, int32_t kv_head);

  Matrix<double> k, v;
  Matrix<double> tk, tv;  // with no rows where the call has no tangents
};

// One query with one key. Where it is not visible, the rest means nothing.
struct Pair {
  bool visible = false;
  double x = 0;
  double tanh = 0;  // of the soft cap
  double probability = 0;
  double kept = 0;  // keep / (1 - p)
  double ts = 0;    // the tangent of the scaled dot product
  double tprobability = 0;
  // For backward to fill in: the gradient of x and of the scaled dot product, and their tangents.
  double dx = 0, tdx = 0;
  double ds = 0, tds = 0;
  double df = 0;  // the gradient of the score function's value
};

// One query's softmax, whose lse is max + log(sum). Where lse is -inf, max and sum are 0.
struct Softmax {
  double max = 0;
  double sum = 0;
  double sink_probability = 0;
  double max_score = -infinity;
};

struct ScalarMath {
  static double product(double a, double b) { return a * b; }
  static double quotient(double a, double b) { return a / b; }
  static double multiply_add(double a, double b, double c) { return a * b + c; }
  static double tanh(double x) { return std::tanh(x); }
  // In float32 by contract: a bias of -1e9 rounds the scores away here as it does everywhere else.
  static double add_product(double sum, double a, float b) {
    return static_cast<float>(sum) + static_cast<float>(a) * b;
  }
};

// A score function runs in float32 by contract, so that its comparisons and ties agree with other back ends'.
using Function = ScoreEvaluation<StandardMath<float>>;

class Head {
 public:
  Head(const Problem& problem, const Tangents& tangents, const Entry& entry, const KeysAndValues& kv,
       int32_t index);

  int32_t index() const { return index_; }
  int32_t queries() const { return entry_.sequence.queries.length; }
  int32_t keys() const { return entry_.sequence.keys.length; }
  const Entry& entry() const { return entry_; }
  std::span<const double> q(int32_t i) const { return q_[i]; }
  std::span<const double> k(int32_t j) const { return kv_.k[j]; }
  std::span<const double> v(int32_t j) const { return kv_.v[j]; }
  std::span<const double> tq(int32_t i) const { return tq_[i]; }
  std::span<const double> tk(int32_t j) const { return kv_.tk[j]; }
  std::span<const double> tv(int32_t j) const { return kv_.tv[j]; }
  double tsink() const { return load_element(tangents_.tsinks, tangents_.tsinks.offset(0, index_)); }

  // The offset of query i's row in q, or in any other tensor with a row for each query.
  int64_t offset_in(const View& view, int32_t i) const {
    return view.offset(entry_.batch, index_, entry_.sequence.queries.first_row + i);
  }

  // Fills in query i's pair with each key.
  Softmax attend(int32_t i, std::span<Pair> pairs) const;

  // After `attend`, fills in the pairs' tangents, and returns the tangent of lse.
  double follow_tangents(int32_t i, const Softmax& softmax, std::span<Pair> pairs) const;

  // From the gradient of the score function's value at a pair, gives that of the scaled dot product, and
  // calls add(element, gradient) for score_floats.
  template <class Add>
  double back_through_function(int32_t i, int32_t j, double gradient, Add add) const {
    Function function(problem_.score_function, nodes());
    function.forward(static_cast<float>(scaled_product(i, j)), {entry_.batch, index_, i, j});
    return function.backward(static_cast<float>(gradient), add);
  }

  // How many queries to work on together, so that their pairs take bounded memory.
  int32_t block_size() const { return lesser(queries(), clamped((1 << 21) / greater(keys(), 1), 1, 256)); }

 private:
  ListedNodes nodes() const { return {problem_.score_function.nodes, problem_.score_function.size}; }
  double scaled_product(int32_t i, int32_t j) const { return dot(q(i), k(j)) * problem_.scale; }
  bool blocks_show(int32_t i, int32_t j) const;
  float bias_of(int32_t i, int32_t j) const;
  Pair score(int32_t i, int32_t j) const;
  double kept(int32_t i, int32_t j) const;

  const Problem& problem_;
  const Tangents& tangents_;
  const Entry& entry_;
  const KeysAndValues& kv_;
  int32_t index_;
  PhiloxKey dropout_key_;
  Matrix<double> q_, tq_;
};

// Calls `visit(tokens)` for each block of a head's queries, in order.
template <class Visit>
void for_each_block(const Head& head, Visit visit) {
  for (Interval block; block.end < head.queries();) {
    block = {block.end, block.end + lesser(head.block_size(), head.queries() - block.end)};
    visit(block);
  }
}

}  // namespace regard::reference
