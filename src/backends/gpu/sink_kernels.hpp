// Computes dsinks in a fixed order. In the first kernel a wave sums over a part of one head's queries, and in
// the second a wave adds up one head's parts.
#pragma once

#include "backends/gpu/delta_kernel.hpp"
#include "semantics/tangents.hpp"

namespace regard::gpu {

struct SinkParams {
  View sinks, stats, deltas, dsinks;
  View tsinks, tangent_terms;  // in the second pass
  int64_t queries = 0;         // of one head, over all batch entries
  int32_t rows = 0;            // of one batch entry
  int32_t heads = 0;
  int32_t parts = 0;
  float* sums = nullptr;  // [heads][parts]
};

template <class Arch>
struct SumSinkParts : SmallKernel {
  using Params = SinkParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t task = block * waves + Arch::wave();
    const int64_t head = task / params.parts;
    if (head >= params.heads) return;
    const float sink = load_float<Arch>(params.sinks, params.sinks.offset(0, head));
    const float tsink = tsink_of<Arch>(params.tsinks, head);
    float sum = 0;
    for (int64_t query = task % params.parts * Arch::wave_size + Arch::lane(); query < params.queries;
         query += int64_t{params.parts} * Arch::wave_size) {
      const int64_t batch = query / params.rows;
      const int64_t row = query % params.rows;
      const RowStats stats = load_stats<Arch>(params.stats, batch, head, row);
      if (stats.sum == 0) continue;
      const float weight = Arch::exp2((sink - stats.max) * log2_e) / stats.sum;
      float delta = Arch::load(params.deltas.at<float>(params.deltas.offset(batch, head, row)));
      if (params.tangent_terms.given()) {
        const QueryTerms moved = load_terms<Arch>(params.tangent_terms, batch, head, row);
        delta = second_sink_delta(tsink, moved.tlse, delta, moved.delta);
      }
      sum -= weight * delta;
    }
    sum = arch::reduce<Arch>(sum, arch::Sum{});
    if (Arch::lane() == 0) Arch::store(params.sums + task, sum);
  }
};

template <class Arch>
struct JoinSinkParts : SmallKernel {
  using Params = SinkParams;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const int64_t head = block * waves + Arch::wave();
    if (head >= params.heads) return;
    float sum = 0;
    for (int part = Arch::lane(); part < params.parts; part += Arch::wave_size) {
      sum += Arch::load(params.sums + head * params.parts + part);
    }
    sum = arch::reduce<Arch>(sum, arch::Sum{});
    if (Arch::lane() == 0) store_float<Arch>(params.dsinks, params.dsinks.offset(0, head), sum);
  }
};

}  // namespace regard::gpu
