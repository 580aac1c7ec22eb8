// A small legal call that owns its memory, for tests to run as it is or to spoil.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

#include "regard/regard.hpp"

namespace regard::test {

using Dims = std::initializer_list<int64_t>;

// Batch 2, 3 queries, 5 keys, 4 heads on 2, head dims 8 and 6.
class SmallCall {
 public:
  static constexpr float unwritten = -77;

  regard_problem problem{.struct_size = sizeof(regard_problem)};
  regard_outputs outputs{.struct_size = sizeof(regard_outputs)};
  regard_gradients gradients{.struct_size = sizeof(regard_gradients)};
  regard_execution execution{.struct_size = sizeof(regard_execution)};

  SmallCall() { use_shapes({2, 3, 4, 8}, {2, 5, 2, 8}, {2, 5, 2, 6}, {2, 3, 4, 6}, {2, 4, 3}, {2, 4, 3, 2}); }
  SmallCall(const SmallCall&) = delete;
  SmallCall& operator=(const SmallCall&) = delete;

  // 6 queries and 10 keys in two packed sequences.
  void pack() {
    use_shapes({6, 4, 8}, {10, 2, 8}, {10, 2, 6}, {6, 4, 6}, {4, 6}, {4, 6, 2});
    problem.layout = REGARD_THD;
    problem.cu_seqlens_q = indices({3}, {0, 2, 6});
    problem.cu_seqlens_kv = indices({3}, {0, 7, 10});
  }

  // Lengths 6 and 3, in 5 pages of 4.
  void page() {
    problem.k = input({5, 4, 2, 8});
    problem.v = input({5, 4, 2, 6});
    problem.cu_seqlens_kv = {};
    problem.page_table = indices({2, 2}, {4, 0, 2, -1});
    problem.seqlens_kv = indices({2}, {6, 3});
  }

  regard_tensor input(Dims shape) {
    std::vector<float>& values = inputs_.emplace_back(count(shape));
    for (float& value : values) value = std::sin(phase_ += 1.7F);
    return tensor(values.data(), REGARD_FLOAT32, shape);
  }

  regard_tensor result(Dims shape) {
    return tensor(results_.emplace_back(count(shape), unwritten).data(), REGARD_FLOAT32, shape);
  }

  regard_tensor indices(Dims shape, Dims values) {
    return tensor(indices_.emplace_back(values).data(), REGARD_INT64, shape);
  }

  regard_status forward() const { return regard_forward(&problem, &outputs, &execution); }
  regard_status backward() const { return regard_backward(&problem, &outputs, &gradients, &execution); }

  const std::deque<std::vector<float>>& results() const { return results_; }

  bool wrote_nothing() const {
    return std::ranges::all_of(results_, [](const std::vector<float>& values) {
      return std::ranges::count(values, unwritten) == std::ssize(values);
    });
  }

 protected:
  // What `indices` put at this address, or nothing.
  std::vector<int64_t> indices_at(const void* data) const {
    const auto found =
        std::ranges::find_if(indices_, [&](const auto& values) { return values.data() == data; });
    return found != indices_.end() ? *found : std::vector<int64_t>{};
  }

 private:
  static size_t count(Dims shape) {
    size_t product = 1;
    for (const int64_t size : shape) product *= size;
    return product;
  }

  void use_shapes(Dims q, Dims k, Dims v, Dims out, Dims lse, Dims stats) {
    problem.q = input(q);
    problem.k = input(k);
    problem.v = input(v);
    outputs.out = result(out);
    outputs.lse = result(lse);
    outputs.stats = result(stats);
    gradients.dout = input(out);
    gradients.dq = result(q);
    gradients.dk = result(k);
    gradients.dv = result(v);
  }

  float phase_ = 0;
  std::deque<std::vector<float>> inputs_, results_;
  std::deque<std::vector<int64_t>> indices_;
};

inline bool last_error_has(const char* text) {
  return std::string(regard_last_error()).find(text) != std::string::npos;
}

// Sets an environment variable for a scope, in which the test starts no thread.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    setenv(name, value, 1);  // NOLINT(concurrency-mt-unsafe)
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }  // NOLINT(concurrency-mt-unsafe)

 private:
  const char* name_;
};

}  // namespace regard::test
