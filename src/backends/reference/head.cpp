#include "backends/reference/head.hpp"

#include <algorithm>
#include <cmath>

#include "semantics/blocks.hpp"
#include "semantics/drafts.hpp"
#include "semantics/resolve_segments.hpp"
#include "semantics/scores.hpp"

namespace regard::reference {
namespace {

// Presents one pair to semantics/scores.hpp as a tile. Its score is already scaled, and `bias` includes the
// relative bias.
struct PairTerms {
  static constexpr bool defers_factors = false;
  const Problem& problem;
  Pair& pair;
  float bias, slope, distance;

  bool has(Term term) const {
    return term != Term::scale &&
           (has_term(problem, term) || (term == Term::bias && problem.relative_bias.given()));
  }
  void keep_tanh(double tanh) const { pair.tanh = tanh; }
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

KeysAndValues::KeysAndValues(const Problem& problem, const Tangents& tangents, const Entry& entry,
                             int32_t kv_head)
    : k(entry.sequence.keys.length, problem.dim),
      v(entry.sequence.keys.length, problem.dim_v),
      tk(tangents.tout.given() ? entry.sequence.keys.length : 0, problem.dim),
      tv(tangents.tout.given() ? entry.sequence.keys.length : 0, problem.dim_v) {
  for (int32_t j = 0; j < entry.sequence.keys.length; ++j) {
    const Slot slot = slot_of(problem.paging, entry.batch, entry.sequence.keys, j);
    const auto load = [&](const View& view, const View& descale, Matrix<double>& to) {
      if (view.given())
        load_row(view, view.offset(slot.batch, kv_head, slot.row), to[j],
                 descale_of(descale, entry.batch, kv_head));
    };
    load(problem.k, problem.k_descale, k);
    load(problem.v, problem.v_descale, v);
    load(tangents.tk, {}, tk);
    load(tangents.tv, {}, tv);
  }
}

Head::Head(const Problem& problem, const Tangents& tangents, const Entry& entry, const KeysAndValues& kv,
           int32_t index)
    : problem_(problem),
      tangents_(tangents),
      entry_(entry),
      kv_(kv),
      index_(index),
      dropout_key_(problem.dropout.key()),
      q_(queries(), problem.dim),
      tq_(queries(), problem.dim) {
  for (int32_t i = 0; i < queries(); ++i) {
    load_row(problem.q, offset_in(problem.q, i), q_[i],
             descale_of(problem.q_descale, entry.batch, index / problem.group));
    load_row(tangents.tq, offset_in(tangents.tq, i), tq_[i]);
  }
}

bool Head::blocks_show(int32_t i, int32_t j) const {
  const BlockRow row(problem_, entry_.batch, index_, i / sparse_block_tokens);
  for (int32_t entry = 0; row.lists(entry); ++entry) {
    if (row.block(entry) == j / sparse_block_tokens) return !row.hides(row.mask(entry), i, j);
  }
  return false;
}

float Head::bias_of(int32_t i, int32_t j) const {
  const View& bias = problem_.bias;
  const View& relative = problem_.relative_bias;
  return static_cast<float>(
      load_element(bias, bias.offset(entry_.batch, index_, i, j)) +
      load_element(relative, relative.offset(entry_.batch, index_, problem_.relative_place(i, j))));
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
  if (problem_.blocks.given() && !blocks_show(i, j)) return {};
  const float bias = bias_of(i, j);
  if (bias == -infinity) return {};

  Pair pair{.x = scaled_product(i, j)};
  if (problem_.score_function.given()) {
    pair.x = Function(problem_.score_function, nodes())
                 .forward(static_cast<float>(pair.x), {entry_.batch, index_, i, j});
  }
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
  double max_score = -infinity;
  for (int32_t j = 0; j < keys(); ++j) {
    pairs[j] = score(i, j);
    if (pairs[j].visible && (pairs[j].x > max_score || std::isnan(pairs[j].x))) max_score = pairs[j].x;
  }
  const double max = std::isnan(sink) ? sink : std::max(max_score, sink);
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
  return {max, sum, std::exp(sink - max) / sum, max_score};
}

double Head::follow_tangents(int32_t i, const Softmax& softmax, std::span<Pair> pairs) const {
  const View& tbias = tangents_.tbias;
  double tlse = softmax.sink_probability == 0 ? 0 : softmax.sink_probability * tsink();
  for (int32_t j = 0; j < keys(); ++j) {
    Pair& pair = pairs[j];
    if (!pair.visible) continue;
    pair.ts = problem_.scale * (dot(tq(i), k(j)) + dot(q(i), tk(j)));
    const double tx = cap_derivative<ScalarMath>(pair.tanh) * pair.ts +
                      load_element(tbias, tbias.offset(entry_.batch, index_, i, j));
    pair.tprobability = pair.probability * tx;
    tlse += pair.tprobability;
  }
  for (Pair& pair : pairs) pair.tprobability -= pair.probability * tlse;
  return tlse;
}

}  // namespace regard::reference
