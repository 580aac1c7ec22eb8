// What the host and the decode kernels agree on.
//
// The rows that read a key-value head, numbered as in gpu/parts.hpp, are cut into tiles. Each such *head
// tile* has blocks of its own. All head tiles split the keys alike, so they read the same tokens at the same
// time.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/elements.hpp"
#include "backends/gpu/parts.hpp"

namespace regard::decode {

using gpu::Divisor;
using gpu::Elements;
using gpu::Join;
using gpu::Row;

inline constexpr int block_waves = 4;

// For head dims up to `dim`. A stage of shared memory holds one tile of keys, each beside its value.
struct Tiling {
  int dim = 0;
  bool e4m3 = false;
  bool latent = false;  // for latent/kernel.cuh, which is wide too

  // A wide row is more than a wave can hold, so the waves share one fragment of rows and divide its columns.
  REGARD_INLINE constexpr bool wide() const { return dim > 256; }
  REGARD_INLINE constexpr int column_waves() const { return wide() ? block_waves : 1; }
  REGARD_INLINE constexpr int rows() const {
    return (latent ? block_waves : block_waves / column_waves()) * arch::side;
  }
  REGARD_INLINE constexpr int waves() const { return latent ? 3 * block_waves : block_waves; }
  REGARD_INLINE constexpr int dim_v() const { return lesser(dim, int{largest_head_dim_v}); }

  // Shared memory and fragments count in 16 bits, which hold this many of the cache's elements.
  REGARD_INLINE constexpr int packing() const { return e4m3 ? 2 : 1; }
  REGARD_INLINE constexpr int k_width() const {
    return round_up(dim / packing(), column_waves() * arch::side);
  }
  REGARD_INLINE constexpr int v_width() const { return latent ? 0 : dim_v() / packing(); }

  // A wave takes a step of keys at once.
  REGARD_INLINE constexpr int step_keys() const {
    if (latent) return 64;
    return wide() ? 16 * packing() : dim <= 128 ? 32 : 16;
  }
  REGARD_INLINE constexpr int steps() const { return wide() ? 1 : 2 * packing(); }
  REGARD_INLINE constexpr int tile_keys() const { return steps() * step_keys(); }

  // Before the stages, a wide block has room for each wave's part of the dot products, and a latent one
  // for some of its queries.
  REGARD_INLINE constexpr int exchange_bytes() const {
    if (latent) return 11 * 1024;
    return wide() ? block_waves * arch::side * step_keys() * 4 : 0;
  }
  REGARD_INLINE constexpr int stage_bytes() const {
    return static_cast<int>(arch::shared_matrix_bytes(tile_keys(), k_width() + v_width()));
  }
  REGARD_INLINE constexpr int shared_bytes(int stages) const {
    return exchange_bytes() + stages * stage_bytes();
  }
  REGARD_INLINE constexpr int resident_blocks() const { return dim <= 64 ? 3 : 2; }
};

inline constexpr Tiling latent_tiling{.dim = largest_head_dim, .latent = true};

// A tile's rows fill 2^n fragments, where n is this.
REGARD_INLINE constexpr int fragment_bits(int32_t rows) {
  return rows > 2 * arch::side ? 2 : rows > arch::side ? 1 : 0;
}

// How the keys of the whole batch are divided; see schedule.hpp.
struct Schedule {
  // What a sweep counts for on the line.
  struct Pace {
    Divisor stretch_keys;
    int32_t finishing = 1;  // stretches that writing its results is worth
  };

  int32_t partitions = 1;
  Divisor queries_per_sweep;
  Pace paces[3];                    // by `fragment_bits`. In the first, a stretch is a tile
  Divisor partitions_per_sequence;  // where `partitions` is a multiple of the batch; otherwise 1
  // With `most_parts` 0, keys are split wherever a partition ends. Otherwise a sequence's own length decides.
  int32_t most_parts = 0;
  Divisor least_part_tiles;
  // Where all sequences are alike, the host knows these. Otherwise they are 0.
  int64_t partition_length = 0;
  int32_t sequence_length = 0;

  REGARD_INLINE bool splits_freely() const { return most_parts == 0; }

  REGARD_INLINE const Divisor& tile_keys() const { return paces[0].stretch_keys; }

  // Finishing does not count where every sequence has partitions to itself, which then divide it evenly.
  REGARD_INLINE int32_t sweep_length(int32_t stretches, const Pace& pace) const {
    if (partitions_per_sequence.value() == 1) return stretches + pace.finishing;
    return partitions_per_sequence.units_in(greater(stretches, 1)) * partitions_per_sequence.value();
  }

  // Where it does not cut freely. It grows with `tiles`.
  REGARD_INLINE int32_t parts_allowed(int32_t tiles) const {
    return clamped(tiles / least_part_tiles, 1, most_parts);
  }
};

// The wait for a block's first keys is a good part of a small call, so the host prepares every divisor.
struct Params {
  Problem problem;
  Outputs outputs;
  Schedule schedule;
  // A buffer holds a sweep. There is a join for each partition where splits are free, or else for each
  // sequence.
  gpu::Parts parts;
  int32_t stages = 2;                // 2 or 3
  int32_t steady_stages = 2;         // those that a long item uses
  int32_t buffers_per_sequence = 0;  // where splits are not free
  bool v_is_in_k = false;            // as in latent attention. A wide kernel then reads the cache once
  Divisor page_size, head_tiles;
  Divisor row_tiles;  // under one key-value head
};

}  // namespace regard::decode
