// Forward, and its tangent.
#include <array>
#include <cmath>

#include "backends/reference/head.hpp"
#include "backends/reference/parallel.hpp"
#include "backends/reference/passes.hpp"

namespace regard::reference {
namespace {

void store_query(const View& view, const Head& head, int32_t i, std::span<const double> row) {
  store_row(view, head.offset_in(view, i), row);
}

// Calls `visit(head, i, softmax, pairs, zeros)` for each query, with dim_v zeros to sum into.
template <class Visit>
void for_each_query(const Problem& problem, const Tangents& tangents, int threads, Visit visit) {
  const auto visit_head = [&](const Head& head) {
    Matrix<Pair> pairs(head.block_size(), head.keys());
    Matrix<double> sums(head.queries(), problem.dim_v);
    for_each_block(head, [&](Interval block) {
      parallel_for(block.size(), int64_t{head.keys()} * (problem.dim + problem.dim_v), threads,
                   [&](int32_t n) {
                     const int32_t i = block.begin + n;
                     visit(head, i, head.attend(i, pairs[n]), pairs[n], sums[i]);
                   });
    });
  };
  if (problem.heads == 0 || problem.queries.capacity == 0) return;
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const Entry entry(problem, batch);
    for (int32_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      const KeysAndValues kv(problem, tangents, entry, kv_head);
      for (int32_t member = 0; member < problem.group; ++member)
        visit_head(Head(problem, tangents, entry, kv, kv_head * problem.group + member));
    }
  }
}

// Fills a result with the value that padding must have. The real queries then overwrite their rows.
void fill_queries(const Problem& problem, const View& view, int32_t columns, float value) {
  fill(view, shape_along(problem, problem.queries, problem.heads, columns), value);
}

}  // namespace

void forward(const Problem& problem, const Outputs& outputs, int threads) {
  fill_queries(problem, outputs.out, problem.dim_v, 0);
  fill_queries(problem, outputs.lse, 1, -infinity);
  fill_queries(problem, outputs.stats, 2, 0);
  fill_queries(problem, outputs.max_scores, 1, -infinity);
  for_each_query(
      problem, {}, threads,
      [&](const Head& head, int32_t i, const Softmax& softmax, std::span<Pair> pairs, std::span<double> out) {
        for (int32_t j = 0; j < head.keys(); ++j) {
          if (pairs[j].visible) add_scaled(out, pairs[j].probability * pairs[j].kept, head.v(j));
        }
        store_query(outputs.out, head, i, out);
        store_query(outputs.lse, head, i, std::array{softmax.max + std::log(softmax.sum)});
        store_query(outputs.stats, head, i, std::array{softmax.max, softmax.sum});
        store_query(outputs.max_scores, head, i, std::array{softmax.max_score});
      });
}

void tangent(const Problem& problem, const Tangents& tangents, int threads) {
  fill_queries(problem, tangents.tout, problem.dim_v, 0);
  fill_queries(problem, tangents.tlse, 1, 0);
  for_each_query(problem, tangents, threads,
                 [&](const Head& head, int32_t i, const Softmax& softmax, std::span<Pair> pairs,
                     std::span<double> tout) {
                   const double tlse = head.follow_tangents(i, softmax, pairs);
                   for (int32_t j = 0; j < head.keys(); ++j) {
                     if (!pairs[j].visible) continue;
                     add_scaled(tout, pairs[j].tprobability * pairs[j].kept, head.v(j));
                     add_scaled(tout, pairs[j].probability * pairs[j].kept, head.tv(j));
                   }
                   store_query(tangents.tout, head, i, tout);
                   store_query(tangents.tlse, head, i, std::array{tlse});
                 });
}

}  // namespace regard::reference
