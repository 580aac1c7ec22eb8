// The gradients of the bias and of the sinks, which sum over axes that the other gradients keep.
#pragma once

#include "backends/cpu/entries.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/scratch.hpp"

namespace regard::cpu {

// Along which of the two token axes dbias has elements of its own.
enum class BiasForm : uint8_t {
  none,
  by_pair,   // summed a cell at a time, since all of it may be quadratic
  by_key,    // summed for each head of each entry, as dk is, and reduced at the end
  by_query,  // or along neither; it follows from the deltas alone
};

BiasForm bias_form_of(const Gradients& gradients);

// Whether a `by_pair` dbias can hold its own sums.
inline bool sums_in_place(const View& dbias) {
  return dbias.dtype == DType::float32 && dbias.column_stride == 1;
}

// The sums of a `by_pair` dbias over some queries and keys, for the heads that read some key-value heads.
class BiasCell {
 public:
  BiasCell(Scratch& scratch, const Call& call, int32_t batch, Interval kv_heads, Interval queries,
           Interval keys);

  const BiasSums& sums() const { return sums_; }
  void write(const Kernels& kernels) const;

 private:
  const View& dbias_;
  int32_t batch_;
  Interval heads_, queries_, keys_;
  BiasSums sums_;
};

// The sums of a `by_key` dbias.
class BiasByKey {
 public:
  BiasByKey(const Call& call, const Entries& entries);

  BiasSums sums(const Entry& entry);
  void write();

 private:
  const Call& call_;
  const Entries& entries_;
  std::vector<int64_t> starts_;  // of each entry's [heads][keys], in `sums_`
  std::vector<float> sums_;
};

// Writes dsinks and a `by_query` dbias, where they are wanted.
void write_gradients_from_deltas(const Call& call, const Entries& entries, const float* deltas);

}  // namespace regard::cpu
