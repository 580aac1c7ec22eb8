// What the host and the decode kernels agree on.
//
// A *row* is one query under one query head. The rows that share a key-value head are packed together, as
// gpu/parts.hpp numbers them, so that a group of heads reads its cache once. They are cut into *head tiles*
// of `Tiling::rows()`, and each head tile has blocks of its own. All head tiles split the keys alike, so they
// read the same tokens at the same time.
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

// The shape of the kernel for head dims up to `dim`. Shared memory is a ring of *stages*, and each holds one
// tile of keys, every key beside its value.
struct Tiling {
  int dim = 0;
  bool e4m3 = false;
  bool latent = false;  // for latent/kernel.cuh, which is wide too
  // A *solo* block is one wave. With few keys, most of an item's time goes on its start and its end, which
  // every wave of a block repeats. Four solo blocks get through four items in that time.
  bool solo = false;

  // Above head dim 256, one wave's registers cannot hold a fragment of rows. In such a *wide* kernel the
  // waves share one fragment of rows, and divide its columns.
  REGARD_INLINE constexpr bool wide() const { return dim > 256; }
  REGARD_INLINE constexpr int column_waves() const { return wide() ? block_waves : 1; }
  // The waves that divide an item among them. A latent block has three such sets, with different jobs.
  REGARD_INLINE constexpr int item_waves() const { return solo ? 1 : block_waves; }
  REGARD_INLINE constexpr int rows() const {
    return (latent ? block_waves : item_waves() / column_waves()) * arch::side;
  }
  REGARD_INLINE constexpr int waves() const { return (latent ? 3 : 1) * item_waves(); }
  REGARD_INLINE constexpr int dim_v() const { return lesser(dim, int{largest_head_dim_v}); }

  // Shared memory and fragments are measured in 16-bit units, and so are the two widths below. One unit holds
  // this many of the cache's elements.
  REGARD_INLINE constexpr int packing() const { return e4m3 ? 2 : 1; }
  REGARD_INLINE constexpr int k_width() const {
    return round_up(dim / packing(), column_waves() * arch::side);
  }
  REGARD_INLINE constexpr int v_width() const { return latent ? 0 : dim_v() / packing(); }

  // A *step* is the keys that a wave scores at once. A tile of keys is `steps()` of them.
  REGARD_INLINE constexpr int step_keys() const {
    if (latent) return 64;
    if (solo && dim <= 64 && !e4m3) return 16;  // so that 16 blocks fit, with three stages each
    return wide() ? 16 * packing() : dim <= 128 ? 32 : 16;
  }
  REGARD_INLINE constexpr int steps() const { return wide() || solo ? 1 : 2 * packing(); }
  REGARD_INLINE constexpr int tile_keys() const { return steps() * step_keys(); }

  // Shared memory in front of the stages. A wide block sums its waves' partial dot products there, and a
  // latent block keeps some of its queries there.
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
  REGARD_INLINE constexpr int resident_blocks() const {
    if (solo) return dim <= 64 ? 16 : 8;
    return dim <= 64 ? 3 : 2;
  }
};

inline constexpr Tiling latent_tiling{.dim = largest_head_dim, .latent = true};

// A head tile with this many rows occupies 1, 2 or 4 fragments. Returns log2 of that number.
REGARD_INLINE constexpr int fragment_bits(int32_t rows) {
  return rows > 2 * arch::side ? 2 : rows > arch::side ? 1 : 0;
}

// How the keys of the whole batch are divided among blocks. schedule.hpp defines the terms.
struct Schedule {
  // The cost model of a sweep: how many keys make one stretch, and how many stretches its epilogue is worth.
  struct Pace {
    Divisor stretch_keys;
    int32_t finishing = 1;
  };

  int32_t partitions = 1;
  Divisor queries_per_sweep;
  Pace paces[3];                    // by `fragment_bits`. In paces[0], a stretch is one tile of keys
  Divisor partitions_per_sequence;  // where `partitions` is a multiple of the batch; otherwise 1
  // Whether each sequence is a line of its own, which spares a block the search for its place.
  bool by_sequence = false;
  // With 0, splits are *free*: a sweep is split wherever a partition ends. Otherwise they are *fixed*: a
  // sweep's own length decides, and it has at most this many parts.
  int32_t most_parts = 0;
  Divisor least_part_tiles;
  // Lengths on the line, in stretches. The host gives them where all sequences have the same shape; otherwise
  // they are 0, and each block measures the line itself.
  int64_t partition_length = 0;
  int32_t sequence_length = 0;

  REGARD_INLINE bool splits_freely() const { return most_parts == 0; }

  REGARD_INLINE const Divisor& tile_keys() const { return paces[0].stretch_keys; }

  // A sweep's length on the line: its stretches and its epilogue. If each sequence has several partitions to
  // itself, the stretches are instead rounded up to a multiple of their number, so that they divide evenly.
  REGARD_INLINE int32_t sweep_length(int32_t stretches, const Pace& pace) const {
    if (partitions_per_sequence.value() == 1) return stretches + pace.finishing;
    return partitions_per_sequence.units_in(greater(stretches, 1)) * partitions_per_sequence.value();
  }

  // With fixed splits, the most parts for a sweep of so many tiles. It never falls as `tiles` grows, so the
  // longest sweep bounds the buffers.
  REGARD_INLINE int32_t parts_allowed(int32_t tiles) const {
    return clamped(tiles / least_part_tiles, 1, most_parts);
  }
};

// The host prepares every divisor, since in a small call much of the time passes before a block's first load.
struct Params {
  Problem problem;
  Outputs outputs;
  Schedule schedule;
  // A buffer holds one part's results for all the rows of a sweep. There is one `Join` for each partition
  // with free splits, and one for each sequence with fixed splits.
  gpu::Parts parts;
  int32_t stages = 2;                // 2 or 3
  int32_t steady_stages = 2;         // how many of those a long work item uses
  int32_t buffers_per_sequence = 0;  // with fixed splits
  bool v_is_in_k = false;            // as in latent attention. A wide kernel then reads the cache once
  Divisor page_size, head_tiles;
  Divisor row_tiles;  // head tiles under one key-value head
};

}  // namespace regard::decode
