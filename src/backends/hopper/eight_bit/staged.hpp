// Staging: small kernels write keys and values to the workspace, in the form that 8-bit products need. They
// read only the keys that some query of the same sequence sees, and fill the rest of a tile with zeros.
#pragma once

#include "arch/launcher.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper::eight_bit {

inline constexpr int tile_keys = 128;
inline constexpr float largest_e4m3 = 448;

// The quantisation step of a tile of int8 keys, padded to the 16 bytes that a bulk copy needs.
struct alignas(16) TileUnit {
  float value;
};

// Where the staged tensors lie in the workspace.
struct Staged {
  int32_t dim = 0;              // the kernel's head dim, to which rows are padded with zeros
  int32_t tiles_per_entry = 0;  // 0 when packed
  int32_t tiles_per_head = 0;   // over the whole batch
  bool has_keys = false;        // whether k is staged; if not, it is e4m3 and is read in place

  // Values are in e4m3. Each tile is transposed, and already swizzled as it will be in shared memory.
  uint8_t* values = nullptr;
  uint8_t* keys = nullptr;  // in e4m3 or int8, row by row

  // These are only for 16-bit inputs. Means and peaks have an entry for each sequence, head and column.
  TileUnit* key_units = nullptr;
  float* key_means = nullptr;
  uint32_t* value_peaks = nullptr;  // the bits of the largest magnitude; must be cleared first

  REGARD_INLINE int64_t tile_bytes() const { return int64_t{tile_keys} * dim; }

  // The index, among its head's tiles, of the tile that starts at `row`. A packed sequence may start anywhere
  // in a tile, so each sequence is given one spare tile.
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

// Queues the kernels that fill `staged`.
void stage(const Problem& problem, const Staged& staged, arch::Launcher& launcher);

}  // namespace regard::hopper::eight_bit
