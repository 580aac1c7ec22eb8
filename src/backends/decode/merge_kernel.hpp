// Joins the parts of the sweeps that were split, and writes their results.
#pragma once

#include "backends/decode/partial.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::decode {

// A join has one thread for each chunk of a sweep's output. Where several joins share a sweep, several
// neighbouring lanes share a chunk, and each reads a few parts. So a sweep of many parts takes no longer than
// one of few.
template <class Arch, class T>
struct Merge : SmallKernel {
  using Params = decode::Params;
  static constexpr int resident_blocks = 6;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Problem& problem = params.problem;
    const auto in_grid = static_cast<int32_t>(block);
    const Join join = Arch::load(params.parts.joins + in_grid / params.blocks_per_join);
    int lane_bits = 0;
    while ((1 << lane_bits) < Arch::wave_size && (parts_at_once << lane_bits) <= join.workers) ++lane_bits;
    const int lanes = 1 << lane_bits;
    if (join.parts < 2 || join.worker >= lanes) return;

    const int64_t in_sweep =
        int64_t{join.worker} * params.blocks_per_join.value() + in_grid % params.blocks_per_join;
    const auto chunk =
        static_cast<int32_t>((in_sweep * waves * Arch::wave_size + Arch::thread()) >> lane_bits);
    const int column = chunk % params.chunks_per_row * Partial<Arch>::columns;
    const int32_t kv_head = chunk / params.chunks_per_row / params.rows_per_sweep;
    const int32_t row = chunk / params.chunks_per_row % params.rows_per_sweep;
    const bool exists = kv_head < problem.kv_heads && row < join.queries * problem.group;

    Partial<Arch> partial;
    const int first_part = Arch::thread() & (lanes - 1);
    if (exists) partial = join_parts(params, join, first_part, lanes, kv_head, row, column);
    for (int bit = 1; bit < lanes; bit *= 2) partial.join(of_other_lane(partial, bit));
    if (!exists || first_part != 0) return;
    const Row place = params.row_of(kv_head, row);
    partial.template write_result<T>(params, join.batch, place.head, join.first_row + place.query, column);
  }

 private:
  static constexpr int parts_at_once = 4;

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
        parts[n] =
            Partial<Arch>::load(params, params.part_row(join.first_buffer + part, kv_head, row), column);
      }
      REGARD_UNROLL
      for (int n = 0; n < parts_at_once; ++n) {
        if (first + n * step < join.parts) partial.join(parts[n]);
      }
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

}  // namespace regard::decode
