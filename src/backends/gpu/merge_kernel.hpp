// The reduction of split-KV: merges the parts of each sequence that was split, by their max and sum, and
// writes its results.
#pragma once

#include "backends/gpu/partial.hpp"
#include "backends/gpu/small_kernel.hpp"

namespace regard::gpu {

inline constexpr int merging_blocks = 6;  // on a multiprocessor

// A `Join` gets one thread for each chunk of its queries' output. Where several joins share one merge, their
// extra threads let neighbouring lanes share a chunk and read a few parts each. So many parts take about as
// long as few.
template <class Arch>
struct MergeParts : SmallKernel {
  using Params = MergeParams;
  static constexpr int resident_blocks = merging_blocks;
  static constexpr bool waits_itself = true;

  // `join_count` was written before the attention kernel began, so it can be read without waiting. Blocks
  // that have no work then exit at once, and make room for the next kernel.
  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    const Parts& parts = params.parts;
    Arch::let_next_kernel_start();
    const int64_t joins = parts.join_count != nullptr ? Arch::load(parts.join_count) : parts.most_joins;
    const int64_t pieces = joins * parts.blocks_per_join.value();
    if (block == 0 || block < pieces) Arch::wait_for_earlier_kernels();
    REGARD_NO_UNROLL
    for (; block < pieces; block += params.blocks)
      merge(params, static_cast<int32_t>(block), [](int32_t /*batch*/) { return true; });
  }

  // Skips the sequences for which `wants(batch)` is false. All of a wave's lanes call `wants` together.
  template <class Wants>
  REGARD_DEVICE static void merge(const Params& params, int32_t block, Wants wants) {
    const Parts& parts = params.parts;
    const Join join = Arch::load(parts.joins + block / parts.blocks_per_join);
    int lane_bits = 0;
    while ((1 << lane_bits) < Arch::wave_size && (parts_at_once << lane_bits) <= join.workers) ++lane_bits;
    const int lanes = 1 << lane_bits;
    if (join.parts < 2 || join.worker >= lanes || !wants(join.batch)) return;

    const int64_t in_join =
        int64_t{join.worker} * parts.blocks_per_join.value() + block % parts.blocks_per_join;
    const auto chunk =
        static_cast<int32_t>((in_join * waves * Arch::wave_size + Arch::thread()) >> lane_bits);
    const int column = chunk % parts.chunks_per_row * Partial<Arch>::columns;
    const int32_t kv_head = chunk / parts.chunks_per_row / parts.rows;
    const int32_t row = chunk / parts.chunks_per_row % parts.rows;
    const bool exists = kv_head < parts.kv_heads && row < join.queries * parts.group.value();

    Partial<Arch> partial;
    const int first_part = Arch::thread() & (lanes - 1);
    if (exists) partial = join_parts(parts, join, first_part, lanes, kv_head, row, column);
    for (int bit = 1; bit < lanes; bit *= 2) partial.join(of_other_lane(partial, bit));
    if (!exists || first_part != 0) return;
    const Row place = parts.row_of(kv_head, row);
    const ResultRow<Arch> result(partial.stats, params.sinks, params.outputs, join.batch, place.head,
                                 join.first_row + place.query);
    result.template write<void>(partial, column);
    if (column == 0) result.write_stats();
  }

 private:
  static constexpr int parts_at_once = 4;

  // Merges every `step`th part from `first` on. Each round issues all its loads before it uses the first.
  REGARD_DEVICE static Partial<Arch> join_parts(const Parts& parts, const Join& join, int first, int step,
                                                int32_t kv_head, int32_t row, int column) {
    Partial<Arch> partial;
    REGARD_NO_UNROLL
    for (; first < join.parts; first += parts_at_once * step) {
      Partial<Arch> loaded[parts_at_once];
      REGARD_UNROLL
      for (int n = 0; n < parts_at_once; ++n) {
        const int part = first + n * step;
        if (part >= join.parts) continue;
        const int32_t buffer = join.first_buffer + part * join.buffer_stride;
        loaded[n] = Partial<Arch>::load(parts, parts.index(buffer, kv_head, row), column);
      }
      REGARD_UNROLL
      for (int n = 0; n < parts_at_once; ++n) {
        if (first + n * step < join.parts) partial.join(loaded[n]);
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

}  // namespace regard::gpu
