// What the host and the decode kernels agree on.
//
// A *row* is one query under one query head. The rows that read a key-value head are numbered query by
// query and cut into tiles. The blocks that serve one such tile form a *track*. All tracks divide the keys
// alike, so they pass over the same tokens at the same time.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/divisor.hpp"
#include "semantics/problem.hpp"

namespace regard::gpu::decode {

inline constexpr int block_waves = 4;
inline constexpr int tile_rows = block_waves * arch::side;

// For head dims up to `dim`. A stage of shared memory holds one tile of keys and values.
struct Tiling {
  int dim = 0;

  constexpr int tile_keys() const { return dim <= 128 ? 64 : 32; }
  constexpr int step_keys() const { return tile_keys() / 2; }  // that a wave takes at once
  constexpr int stage_bytes() const { return 2 * tile_keys() * dim * static_cast<int>(sizeof(uint16_t)); }
  constexpr int resident_blocks() const { return dim <= 64 ? 3 : 2; }
};

// How the keys of the whole batch are divided; see schedule.hpp.
struct Schedule {
  int32_t shares = 1;
  Divisor tile_keys, queries_per_pass;
  Divisor shares_per_sequence;  // where `shares` is a multiple of the batch; otherwise 1
  // With `most_parts` 0, keys are cut wherever a share ends. Otherwise a sequence's own length decides.
  int32_t most_parts = 0;
  Divisor least_part_tiles;
  // Where all sequences are alike, the host knows these. Otherwise they are 0.
  int64_t share_length = 0;
  int32_t stretch_length = 0;

  REGARD_INLINE bool cuts_freely() const { return most_parts == 0; }

  // On the line. Finishing counts as a tile, unless each of a batch of equal sequences has shares to itself.
  REGARD_INLINE int32_t pass_length(int32_t tiles) const {
    if (shares_per_sequence.value() == 1) return tiles + 1;
    return shares_per_sequence.units_in(greater(tiles, 1)) * shares_per_sequence.value();
  }

  // Where it does not cut freely. It grows with `tiles`.
  REGARD_INLINE int32_t parts_allowed(int32_t tiles) const {
    return clamped(tiles / least_part_tiles, 1, most_parts);
  }
};

// Asks the merge kernel to join the parts of one pass, or to help with that.
struct alignas(16) Join {
  int64_t first_slot = 0;
  int32_t parts = 0;  // below 2: nothing to do
  int32_t batch = 0;
  int32_t first_row = 0;  // in q and out
  int32_t queries = 0;
  int32_t workers = 1;  // joins that share the job
  int32_t worker = 0;
};

// Results over some of a pass's keys, not yet normalised. Each lies in a slot.
struct Parts {
  RowStats* stats = nullptr;  // [slot][kv_head][row]
  float* outs = nullptr;      // [slot][kv_head][row][dim_v]
  // One for each share where cuts are free, and otherwise for each sequence. Null if nothing is cut.
  Join* joins = nullptr;
  int32_t slots_per_sequence = 0;  // where cuts are not free
  int32_t join_count = 0;
};

// A row's coordinates, with the query counted from its pass's first.
struct Row {
  int32_t head = 0;
  int32_t query = 0;
};

// The wait for a block's first keys is a good part of a small call, so the host prepares every divisor.
struct Params {
  Problem problem;
  Outputs outputs;
  Schedule schedule;
  Parts parts;
  int32_t stages = 2;         // 2 or 3
  int32_t steady_stages = 2;  // those that a long piece uses
  Divisor group, page_size, tracks;
  Divisor rows_per_pass, row_tiles;  // under one key-value head
  Divisor chunks_per_row;            // of out
  Divisor blocks_per_join;

  REGARD_INLINE Row row_of(int32_t kv_head, int32_t row) const {
    return {kv_head * group.value() + row % group, row / group};
  }

  // The index in `parts`.
  REGARD_INLINE int64_t part_row(int64_t slot, int32_t kv_head, int32_t row) const {
    return (slot * problem.kv_heads + kv_head) * rows_per_pass.value() + row;
  }
};

}  // namespace regard::gpu::decode
