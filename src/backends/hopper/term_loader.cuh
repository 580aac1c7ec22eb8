// In a kernel that owns keys, brings each streamed query's offset and delta (weights.cuh) to shared memory.
#pragma once

#include "backends/hopper/shared.cuh"
#include "backends/hopper/weights.cuh"

namespace regard::hopper {

// Splits x into three bfloat16 values whose sum is exactly x, followed by a 0.
REGARD_SM90 uint2 in_three_parts(float x) {
  const auto top = [](float y) { return __uint_as_float(__float_as_uint(y) & 0xFFFF0000U); };
  const float rest = x - top(x);
  return {pack_pair<BFloat16>(top(x), top(rest)), pack_pair<BFloat16>(rest - top(rest), 0)};
}

// One row of `FoldedTerms`. All its values must be finite, since each product multiplies the other term's
// values by 0. So a query that has no weights gets a very large offset in place of infinity.
REGARD_SM90 uint4 in_parts(QueryTerms query, float unit) {
  const uint2 offset = in_three_parts(
      query.stats.sum == 0 ? -0x1p100F : -query.offset(false) * fast_reciprocal(unit * log2_e));
  const uint2 delta = in_three_parts(-query.live_delta());
  return {offset.x, offset.y, delta.x, delta.y};
}

template <Tiling T>
REGARD_SM90 void load_terms(const Params& params, Shared<T>& shared, uint32_t n) {
  constexpr int each = ceil_div(T.columns, warp_size);
  const Step& step = shared.steps[n];
  const int me = lane();
  const QueryTermSource source(params, step, step.other);
  QueryTerms query[each];
  unrolled<each>([&](int k) { query[k] = source.load(k * warp_size + me); });
  bool huge = false;
  unrolled<each>(
      [&](int k) { huge |= is_huge(query[k].stats.max) || (T.has(folded) && !query[k].finite()); });
  huge = any_lane(huge);

  shared.qk_ring.acquire(n);
  auto& terms = shared.terms[n];
  unrolled<each>([&](int k) {
    const int column = k * warp_size + me;
    if (column >= T.columns) return;
    if constexpr (T.has(folded)) {
      terms.row[column] = huge ? uint4{} : in_parts(query[k], params.units.capped);
    } else {
      terms.offset[terms.place(column)] = query[k].offset(huge);
      terms.delta[terms.place(column)] = query[k].live_delta();
    }
  });
  if (me == 0) shared.huge[n] = huge;
  if constexpr (T.has(folded)) fence_async_proxy();
  shared.qk_ring.full(n).arrive();
}

}  // namespace regard::hopper
