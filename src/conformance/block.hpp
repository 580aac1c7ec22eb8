// A case cut into dense blocks, with every option spelled out for each pair of a query and a key.
// Apart from dropout's random bits, this shares no code with the library's own semantics.
#pragma once

#include "conformance/inputs.hpp"
#include "conformance/matrix.hpp"

namespace regard::conformance {

// One key-value head of one sequence. Keys of segment 0 are zeros.
struct KeyHead {
  int64_t sequence, kv_head;
  Matrix<float> k, v;  // times their descales
  Matrix<float> tk, tv;

  KeyHead(const Inputs& inputs, int64_t of_sequence, int64_t of_kv_head);
};

// Some queries of one head, against all the keys of their sequence. It never has queries of segment 0.
struct Block {
  int64_t sequence, head;
  std::vector<int64_t> queries;
  Matrix<float> q, dout;  // q is multiplied by its descale
  std::vector<float> dlse;
  float sink = -infinity;
  Matrix<float> bias;     // includes the relative bias; -inf wherever any option hides the key
  Matrix<float> penalty;  // ALiBi's slope times the distance
  Matrix<float> keep;     // dropout's factor: 0 or 1 / (1 - p)
  // These have no rows where the case has no tangents.
  Matrix<float> tq, tbias;
  float tsink = 0;
  mutable FormulaEvaluator function;  // evaluating it changes only its scratch space

  Block(const Inputs& inputs, int64_t of_sequence, int64_t of_head, std::vector<int64_t> of_queries);

  int64_t rows() const { return bias.rows(); }
  int64_t keys() const { return bias.columns(); }
  bool sees(int64_t row, int64_t key) const { return bias[row][key] != -infinity; }
  FormulaEvaluator::Place place(int64_t row, int64_t key) const {
    return {sequence, head, queries[row], key};
  }
};

// The queries of a sequence that are checked and are not padding, in groups that fit a cache.
std::vector<std::vector<int64_t>> query_groups(const Inputs& inputs, int64_t sequence);

}  // namespace regard::conformance
