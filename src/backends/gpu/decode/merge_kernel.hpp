// Joins the parts of the passes that were cut, and writes their results.
#pragma once

#include "backends/gpu/decode/partial.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu::decode {

// A join has one thread for each chunk of a pass's output.
REGARD_INLINE int32_t blocks_per_join(const Params& params, int wave_size) {
  const int32_t chunks_per_row = params.problem.dim_v / Elements<uint16_t>::count;
  return ceil_div(params.problem.kv_heads * params.rows_per_pass() * chunks_per_row,
                  SmallKernel::waves * wave_size);
}

// Where several joins share a pass, several neighbouring lanes share a chunk, and each reads a few parts.
// So a pass of many parts takes no longer than one of few.
template <class Arch, class T>
struct Merge : SmallKernel {
  using Params = decode::Params;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Problem& problem = params.problem;
    const int32_t blocks = blocks_per_join(params, Arch::wave_size);
    const Join join = Arch::load(params.parts.joins + block / blocks);
    int lanes = 1;
    while (lanes < Arch::wave_size && lanes * parts_at_once <= join.workers) lanes *= 2;
    if (join.parts < 2 || join.worker >= lanes) return;

    constexpr int threads = waves * Arch::wave_size;
    const auto chunk = static_cast<int32_t>(
        (join.worker * int64_t{blocks} + block % blocks) * (threads / lanes) + Arch::thread() / lanes);
    const int32_t chunks_per_row = problem.dim_v / Partial<Arch>::columns;
    const int column = chunk % chunks_per_row * Partial<Arch>::columns;
    const int32_t kv_head = chunk / chunks_per_row / params.rows_per_pass();
    const int32_t row = chunk / chunks_per_row % params.rows_per_pass();
    const bool exists = kv_head < problem.kv_heads && row < join.queries * problem.group;

    Partial<Arch> partial;
    const int first_part = Arch::thread() % lanes;
    if (exists) partial = join_parts(params, join, first_part, lanes, kv_head, row, column);
    for (int bit = 1; bit < lanes; bit *= 2) partial.join(of_other_lane(partial, bit));
    if (!exists || first_part != 0) return;
    const Row place = row_of(problem, kv_head, row);
    partial.template write_result<T>(params, join.batch, place.head, join.first_row + place.query, column);
  }

 private:
  static constexpr int parts_at_once = 8;

  // All of a round's loads are under way before the first is used.
  REGARD_DEVICE static Partial<Arch> join_parts(const Params& params, const Join& join, int first, int step,
                                                int32_t kv_head, int32_t row, int column) {
    Partial<Arch> partial;
    REGARD_NO_UNROLL
    for (; first < join.parts; first += parts_at_once * step) {
      Partial<Arch> parts[parts_at_once];
      REGARD_UNROLL
      for (int n = 0; n < parts_at_once; ++n) {
        const int part = first + n * step;
        if (part >= join.parts) continue;
        parts[n] = Partial<Arch>::load(params, params.part_row(join.first_slot + part, kv_head, row), column);
      }
      REGARD_UNROLL
      for (const Partial<Arch>& part : parts) partial.join(part);
    }
    return partial;
  }

  REGARD_DEVICE static Partial<Arch> of_other_lane(Partial<Arch> partial, int bit) {
    const auto swap = [bit](float& x) { x = bits_as<float>(Arch::shuffle_xor(bits_as<uint32_t>(x), bit)); };
    swap(partial.stats.max);
    swap(partial.stats.sum);
    REGARD_UNROLL
    for (int n = 0; n < Partial<Arch>::columns; ++n) swap(partial[n]);
    return partial;
  }
};

}  // namespace regard::gpu::decode
