// Keys and values in the form that 8-bit products need, which small kernels first write to the workspace.
// Only the keys that some query of their own sequence sees are read. The rest of a tile is zeros.
#pragma once

#include "arch/launcher.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper::eight_bit {

inline constexpr int tile_keys = 128;
inline constexpr float largest_e4m3 = 448;

// What one step of an int8 tile stands for. It has the least size that a bulk copy moves.
struct alignas(16) TileUnit {
  float value;
};

struct Staged {
  int32_t dim = 0;              // the kernel's, to which rows are filled with zeros
  int32_t tiles_per_entry = 0;  // 0 when packed
  int32_t tiles_per_head = 0;   // over the whole batch
  bool has_keys = false;        // otherwise k is e4m3, and is read in place

  // In e4m3. Each tile is transposed, and laid out as it will be in shared memory.
  uint8_t* values = nullptr;
  uint8_t* keys = nullptr;  // in plain rows

  // These are only for 16-bit inputs. The last two are for each sequence, head and column.
  TileUnit* key_units = nullptr;
  float* key_means = nullptr;
  uint32_t* value_peaks = nullptr;  // the bits of the largest magnitude. They must start as 0

  REGARD_INLINE int64_t tile_bytes() const { return int64_t{tile_keys} * dim; }

  // Within its head's. A packed sequence may start anywhere in a tile, so each gets one to spare.
  REGARD_INLINE int32_t tile_of(int32_t batch, int32_t row) const {
    return batch * greater(tiles_per_entry, 1) + row / tile_keys;
  }

  REGARD_INLINE int64_t index(int32_t kv_head, int32_t tile) const {
    return int64_t{kv_head} * tiles_per_head + tile;
  }

  REGARD_INLINE int64_t first_column(const Problem& problem, int32_t batch, int32_t kv_head) const {
    return (int64_t{batch} * problem.kv_heads + kv_head) * dim;
  }
};

void stage(const Problem& problem, const Staged& staged, arch::Launcher& launcher);

}  // namespace regard::hopper::eight_bit
