#include <cmath>

#include "backends/reference/head.hpp"
#include "backends/reference/parallel.hpp"
#include "backends/reference/passes.hpp"

namespace regard::reference {
namespace {

void forward_query(const Head& head, int32_t i, std::span<Pair> pairs, std::span<double> out,
                   const Outputs& outputs) {
  const Softmax softmax = head.attend(i, pairs);
  for (int32_t j = 0; j < head.keys(); ++j) {
    if (pairs[j].visible) add_scaled(out, pairs[j].probability * pairs[j].kept, head.v(j));
  }
  const double lse[] = {softmax.max + std::log(softmax.sum)};
  const double stats[] = {softmax.max, softmax.sum};
  store_row(outputs.out, head.offset_in(outputs.out, i), out);
  store_row(outputs.lse, head.offset_in(outputs.lse, i), lse);
  store_row(outputs.stats, head.offset_in(outputs.stats, i), stats);
}

void forward_head(const Problem& problem, const Head& head, const Outputs& outputs, int threads) {
  Matrix<Pair> pairs(head.block_size(), head.keys());
  Matrix<double> out(head.queries(), problem.dim_v);
  for_each_block(head, [&](Interval block) {
    parallel_for(block.size(), int64_t{head.keys()} * (problem.dim + problem.dim_v), threads, [&](int32_t n) {
      forward_query(head, block.begin + n, pairs[n], out[block.begin + n], outputs);
    });
  });
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, int threads) {
  // Padding keeps these values.
  fill(outputs.out, shape_along(problem, problem.queries, problem.heads, problem.dim_v), 0);
  fill(outputs.lse, shape_along(problem, problem.queries, problem.heads, 1), -infinity);
  fill(outputs.stats, shape_along(problem, problem.queries, problem.heads, 2), 0);
  if (problem.heads == 0 || problem.queries.capacity == 0) return;

  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const Entry entry(problem, batch);
    for (int32_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      const KeysAndValues kv(problem, entry, kv_head);
      for (int32_t member = 0; member < problem.group; ++member) {
        forward_head(problem, Head(problem, entry, kv, kv_head * problem.group + member), outputs, threads);
      }
    }
  }
}

}  // namespace regard::reference
