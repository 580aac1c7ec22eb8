// One head of one sequence, and the softmax of each of its queries.
#pragma once

#include <span>
#include <vector>

#include "backends/reference/matrix.hpp"
#include "semantics/segments.hpp"

namespace regard::reference {

// One batch entry: where its tokens lie, and which of them see each other by segment and position.
struct Entry {
  Entry(const Problem& problem, int32_t batch);

  int32_t batch;
  Sequence sequence;
  std::vector<SegmentToken> queries, keys;  // with no segment ids, all are in one segment
};

struct KeysAndValues {
  KeysAndValues(const Problem& problem, const Entry& entry, int32_t kv_head);

  Matrix<double> k, v;
};

// One query with one key. Where it is not visible, the rest means nothing.
struct Pair {
  bool visible = false;
  double x = 0;
  double x_per_dot = 0;  // the derivative of x by dot(q, k)
  double probability = 0;
  double kept = 0;  // keep / (1 - p)
  double dx = 0;    // for backward to fill in
};

// lse is max + log(sum). Where it is -inf, both are 0.
struct Softmax {
  double max = 0;
  double sum = 0;
  double sink_probability = 0;
};

class Head {
 public:
  Head(const Problem& problem, const Entry& entry, const KeysAndValues& kv, int32_t index);

  int32_t index() const { return index_; }
  int32_t queries() const { return entry_.sequence.queries.length; }
  int32_t keys() const { return entry_.sequence.keys.length; }
  const Entry& entry() const { return entry_; }
  std::span<const double> q(int32_t i) const { return q_[i]; }
  std::span<const double> k(int32_t j) const { return kv_.k[j]; }
  std::span<const double> v(int32_t j) const { return kv_.v[j]; }

  // Of query i's row in q, or in any tensor like it.
  int64_t offset_in(const View& view, int32_t i) const {
    return view.offset(entry_.batch, index_, entry_.sequence.queries.first_row + i);
  }

  // Fills in query i's pair with each key.
  Softmax attend(int32_t i, std::span<Pair> pairs) const;

  // How many queries to work on together, so that their pairs take bounded memory.
  int32_t block_size() const { return lesser(queries(), clamped((1 << 21) / greater(keys(), 1), 1, 256)); }

 private:
  Pair score(int32_t i, int32_t j) const;
  double kept(int32_t i, int32_t j) const;

  const Problem& problem_;
  const Entry& entry_;
  const KeysAndValues& kv_;
  int32_t index_;
  PhiloxKey dropout_key_;
  Matrix<double> q_;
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
