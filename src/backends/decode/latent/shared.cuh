// The latent kernel's parameters and shared memory.
#pragma once

#include "arch/cuda/arch.cuh"
#include "arch/cuda/sm90/barrier.cuh"
#include "arch/cuda/sm90/tensor_map.hpp"
#include "arch/cuda/sm90/wgmma.cuh"
#include "backends/decode/roles.hpp"

namespace regard::decode::latent {

using Arch = cuda::Arch;
using sm90::Depth;
using sm90::unrolled;

inline constexpr Tiling tiling = latent_tiling;
inline constexpr int tile_keys = tiling.tile_keys();
inline constexpr int stages = 3;
inline constexpr int summing_warps = 2 * sm90::group_warps;

using Roles = WaveRoles<tiling>;
using Tile = sm90::SharedTile<tile_keys, tiling.dim>;

// The last 64 columns of a key are no part of its value, so a tile's weights overwrite them after q·k.
inline constexpr int last_panel = Tile::panels - 1;
static_assert(last_panel * sm90::panel_columns == tiling.dim_v() && tile_keys == sm90::panel_columns);

struct MappedParams {
  sm90::TensorMap keys;  // its `box_rows` is 0 if the keys come by cp.async
  Params params;

  REGARD_SM90 bool is_mapped() const { return keys.box_rows > 0; }
  REGARD_SM90 int loading_warps() const { return is_mapped() ? tile_keys / keys.box_rows : summing_warps; }
};

// The running maximum and sum of each of a lane's two rows.
struct alignas(16) Totals {
  RowStats of[2] = {{-infinity, 0}, {-infinity, 0}};
};

// `row_pair` numbers a lane's pair of rows, in the same way in all three warpgroups.
inline constexpr int row_pairs = sm90::group_rows / 2;
REGARD_SM90 int row_pair() { return Arch::thread() % sm90::group_threads / 4; }
REGARD_SM90 int first_row_of_warp() { return Arch::wave() % sm90::group_warps * sm90::warp_rows; }

// 16 columns of a left operand, as two matrices of 8 with no swizzle.
struct LoneSlice {
  arch::Chunk halves[2][sm90::group_rows];

  REGARD_SM90 uint64_t descriptor() const {
    return sm90::NarrowOperand{sm90::shared_address(this)}.descriptor(0) | sm90::group_rows << 16;
  }
};

struct Shared {
  // The queries' columns for which no registers are left: the last panel, and the slice before it.
  sm90::SharedTile<sm90::group_rows, sm90::panel_columns> query_panel;
  union {
    LoneSlice query_slice;
    float4 totals[row_pairs];  // after an item's last tile
  };
  float2 rescales[stages][row_pairs];  // the factors by which to rescale the sums before adding each tile
  sm90::Ring<stages> key_ring;
  // `weighed`: a tile's weights and rescales are written. `may_sum`: it is the summing warpgroups' turn.
  sm90::Mbarrier weighed[stages];
  sm90::Mbarrier may_sum[stages];
  sm90::Ring<1> totals_ring;
  Tile tiles[stages];

  REGARD_SM90 void init(int loading_warps) {
    key_ring.init(loading_warps, summing_warps);
    for (sm90::Mbarrier& barrier : weighed) barrier.init(sm90::group_warps);
    for (sm90::Mbarrier& barrier : may_sum) barrier.init(sm90::group_warps);
    totals_ring.init(sm90::group_warps, summing_warps);
  }

  // Tiles are numbered through all of a block's items.
  REGARD_SM90 Tile& tile(uint32_t n) { return tiles[sm90::uniform(n % stages)]; }
};
static_assert(sizeof(Shared) == tiling.shared_bytes(stages));

REGARD_SM90 Shared& shared() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace regard::decode::latent
