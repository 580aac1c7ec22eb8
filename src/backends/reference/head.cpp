#include "backends/reference/head.hpp"

#include <algorithm>
#include <cmath>

#include "semantics/drafts.hpp"
#include "semantics/resolve_segments.hpp"
#include "semantics/scores.hpp"

namespace regard::reference {
namespace {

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

// One pair, as semantics/scores.hpp takes a tile.
struct PairTerms {
  static constexpr bool defers_factors = false;
  const Problem& problem;
  Pair& pair;
  float bias, slope, distance;

  bool has(Term term) const { return has_term(problem, term); }
  void keep_cap_derivative(double value) const { pair.x_per_dot *= value; }
  void each(auto change) const { change(pair.x); }
  void each_with_bias(auto change) const { change(pair.x, bias); }
  void each_with_distance(auto change) const { change(pair.x, slope, distance); }
};

}  // namespace

Entry::Entry(const Problem& problem, int32_t batch)
    : batch(batch),
      sequence(sequence_of(problem, batch)),
      queries(sequence.queries.length),
      keys(sequence.keys.length) {
  if (problem.segmented()) resolve_segments(problem, batch, queries, keys);
}

KeysAndValues::KeysAndValues(const Problem& problem, const Entry& entry, int32_t kv_head)
    : k(entry.sequence.keys.length, problem.dim), v(entry.sequence.keys.length, problem.dim_v) {
  for (int32_t j = 0; j < entry.sequence.keys.length; ++j) {
    const Slot slot = slot_of(problem.paging, entry.batch, entry.sequence.keys, j);
    load_row(problem.k, problem.k.offset(slot.batch, kv_head, slot.row), k[j]);
    load_row(problem.v, problem.v.offset(slot.batch, kv_head, slot.row), v[j]);
  }
}

Head::Head(const Problem& problem, const Entry& entry, const KeysAndValues& kv, int32_t index)
    : problem_(problem),
      entry_(entry),
      kv_(kv),
      index_(index),
      dropout_key_(problem.dropout.key()),
      q_(queries(), problem.dim) {
  for (int32_t i = 0; i < queries(); ++i) load_row(problem.q, offset_in(problem.q, i), q_[i]);
}

Pair Head::score(int32_t i, int32_t j) const {
  const auto element = [&](const View& view) { return view.offset(entry_.batch, index_, i, j); };

  int64_t distance = int64_t{j} - i - entry_.sequence.shift;
  if (problem_.segmented()) {
    if (entry_.queries[i].segment != entry_.keys[j].segment) return {};
    distance = int64_t{entry_.keys[j].position} - entry_.queries[i].position;
  }
  if (!problem_.band.contains(distance)) return {};
  if (problem_.mask.given() && !problem_.mask.flag(element(problem_.mask))) return {};
  if (DraftTree(problem_, entry_.batch, entry_.sequence).hides(i, j)) return {};
  const float bias = problem_.bias.given() ? problem_.bias.load(element(problem_.bias)) : 0;
  if (bias == -infinity) return {};

  Pair pair{.x = dot(q(i), k(j)), .x_per_dot = problem_.scale};
  const float slope = problem_.slopes.given() ? problem_.slopes.load(element(problem_.slopes)) : 0;
  apply_score_terms<ScalarMath>(
      problem_, PairTerms{problem_, pair, bias, slope, static_cast<float>(std::abs(distance))});
  pair.visible = pair.x != -infinity;
  return pair;
}

double Head::kept(int32_t i, int32_t j) const {
  const Dropout& dropout = problem_.dropout;
  if (!dropout.active) return 1;
  return dropout.keep(dropout_key_, entry_.batch, index_, i, j) ? dropout.keep_scale : 0;
}

Softmax Head::attend(int32_t i, std::span<Pair> pairs) const {
  if (problem_.segmented() && entry_.queries[i].segment == SegmentToken::padding) {
    std::ranges::fill(pairs, Pair{});
    return {};
  }
  const double sink =
      problem_.sinks.given() ? problem_.sinks.load(problem_.sinks.offset(0, index_)) : -infinity;
  double max = sink;
  for (int32_t j = 0; j < keys(); ++j) {
    pairs[j] = score(i, j);
    if (pairs[j].visible && (pairs[j].x > max || std::isnan(pairs[j].x))) max = pairs[j].x;
  }
  if (max == -infinity) return {};

  double sum = std::exp(sink - max);
  for (Pair& pair : pairs) {
    if (!pair.visible) continue;
    pair.probability = std::exp(pair.x - max);
    sum += pair.probability;
  }
  for (int32_t j = 0; j < keys(); ++j) {
    if (!pairs[j].visible) continue;
    pairs[j].probability /= sum;
    pairs[j].kept = kept(i, j);
  }
  return {max, sum, std::exp(sink - max) / sum};
}

}  // namespace regard::reference
