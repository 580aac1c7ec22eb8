// A case's data. Only what the call may use is filled in; the rest of each buffer is NaN.
#pragma once

#include "conformance/arguments.hpp"

namespace regard::conformance {

class Inputs {
 public:
  explicit Inputs(Case described);

  const Case& spec() const { return spec_; }
  const Tensor& operator[](Field field) const { return tensors_[field]; }

  // Where a sequence's token lies, in any tensor that has a row for each query, or for each key.
  RowIndex query_row(int64_t sequence, int64_t head, int64_t index) const;
  RowIndex key_row(int64_t sequence, int64_t kv_head, int64_t index) const;

  // A sampled case is checked on some key-value heads, and there on some queries. The other queries of
  // those heads get a dout of 0, so that the keys' gradients follow from the sample alone.
  bool checks_head(int64_t sequence, int64_t kv_head) const;
  bool checks_query(int64_t sequence, int64_t index) const;

  // For each block of keys: `unlisted`, `whole`, or the number of its mask.
  static constexpr int64_t unlisted = -2, whole = -1;
  std::vector<int64_t> blocks_seen(int64_t sequence, int64_t head, int64_t query_block) const;

  FormulaEvaluator function() const { return {spec_.function, floats_, integers_}; }

 private:
  void assign_pages();
  void fill_indices();
  void fill_blocks();
  void fill_function_tensors();
  void spoil_indices();
  void fill_row(Field field, const Pattern& pattern, RowIndex at, Element element);
  void fill_queries(int64_t sequence);
  void fill_keys(int64_t sequence);
  void fill_table(Field field, const Table& table);
  void fill_whole(Field field, const Pattern& pattern);

  Case spec_;
  ByField<Tensor> tensors_;
  std::vector<int64_t> pages_;
  std::vector<float> floats_;
  std::vector<int64_t> integers_;
};

}  // namespace regard::conformance
