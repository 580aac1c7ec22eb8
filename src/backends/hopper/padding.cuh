// Rows with segment id 0 may hold NaN, and a weight of 0 times NaN is still NaN. So a tile that has such rows
// is *scrubbed*: TMA signals a barrier of the loader's own, and the loader zeroes the rows before it marks
// the tile full.
#pragma once

#include "backends/hopper/shared.cuh"

namespace regard::hopper {

template <Role Of>
class PaddingScrubber {
 public:
  REGARD_SM90 PaddingScrubber(const Params& params, int32_t batch, TokenTile tile)
      : params_(params), batch_(batch), tile_(tile) {}

  REGARD_SM90 bool finds_padding() const {
    bool found = false;
#pragma unroll 4
    for (int row = lane(); row < tile_.count; row += warp_size) found |= is_padding(row);
    return any_lane(found);
  }

  // Waits for the tiles to land on `barrier`, scrubs them, and arrives on `full` in TMA's place.
  template <class... Tiles>
  REGARD_SM90 void hand_over(ScrubBarrier& barrier, Mbarrier& full, Tiles&... tiles) const {
    const uint32_t use = barrier.uses;
    barrier.landed.wait(use);
#pragma unroll 1
    for (int first = 0; first < tile_.count; first += warp_size) {
      const bool mine = first + lane() < tile_.count && is_padding(first + lane());
#pragma unroll 1
      for (uint32_t rows = __ballot_sync(all_lanes, mine); rows != 0; rows &= rows - 1)
        (tiles.zero_row(first + __ffs(static_cast<int>(rows)) - 1), ...);
    }
    fence_async_proxy();
    full.arrive();
    barrier.uses = use + 1;
    __syncwarp();
  }

 private:
  REGARD_SM90 bool is_padding(int row) const {
    return segment_token<Of>(params_, batch_, tile_.begin + row).segment == SegmentToken::padding;
  }

  const Params& params_;
  int32_t batch_;
  TokenTile tile_;
};

}  // namespace regard::hopper
