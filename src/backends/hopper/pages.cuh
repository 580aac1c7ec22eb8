// Loads a step's tile of keys or values from a paged cache. Page numbers are read before `acquire` waits for
// the buffer, which hides their latency.
#pragma once

#include "backends/hopper/step.cuh"

namespace regard::hopper {

template <class Tile>
class PagedTile {
 public:
  // Keys before a window are not worth reading, and load as zeros like those past the end.
  REGARD_SM90 PagedTile(const Params& params, const Step& step)
      : params_(params),
        step_(step),
        wanted_{params.problem.segmented() ? 0 : step.band.begin, step.other.count} {}

  // Loads the tile by TMA, in pieces that each lie within one page. Each lane issues one piece.
  template <class Acquire>
  REGARD_SM90 void load(const TensorMap& map, Tile& tile, Mbarrier& landed, Acquire acquire) const {
    static_assert(Tile::rows <= warp_size * least_page_piece);
    const int piece = map.box_rows;
    const int row = lane() * piece;
    const int count = row + piece > wanted_.begin ? clamped(wanted_.end - row, 0, piece) : 0;
    const Box box(map, count > 0 ? page_of(row) : 0, step_.kv_head, row_in_page(row), count);
    acquire();
    if (elected()) landed.arrive_expecting(Tile::bytes);
    __syncwarp();
    if (row < Tile::rows) box.load(tile, landed, row);
  }

  // Loads the tile by cp.async, for pages of any size. Each lane looks up one row's address, and passes it by
  // a shuffle to the four lanes that copy that row.
  template <class Acquire>
  REGARD_SM90 void gather(const View& from, int dim, Tile& tile, Mbarrier& landed, Acquire acquire) const {
    constexpr int rounds = ceil_div(Tile::rows, warp_size);
    const uint16_t* rows[rounds];
    int32_t pages[rounds];
    unrolled<rounds>([&](int round) {
      pages[round] = wanted_.end > 0 ? page_of(lesser(round * warp_size + lane(), wanted_.end - 1)) : 0;
    });
    prefetch_next_pages();
    const uint16_t* head = from.at<uint16_t>(from.offset(0, step_.kv_head));
    unrolled<rounds>([&](int round) {
      rows[round] =
          head + pages[round] * from.batch_stride + row_in_page(round * warp_size + lane()) * from.row_stride;
    });
    acquire();
    const bool whole = wanted_.begin <= 0 && wanted_.end == Tile::rows && dim == Tile::panels * panel_columns;
    if (whole) {
      unrolled<rounds>([&](int round) { copy_rows<true>(rows[round], dim, tile, round * warp_size); });
    } else {
      unrolled<rounds>([&](int round) { copy_rows<false>(rows[round], dim, tile, round * warp_size); });
    }
    landed.arrive_after_copies();
  }

 private:
  static constexpr int chunk_columns = 8;
  static constexpr int lanes_per_row = panel_columns / chunk_columns / 2;

  REGARD_SM90 int32_t page_of(int row) const {
    const Paging& paging = params_.problem.paging;
    const int64_t page = paging.table(step_.batch, (step_.other.begin + row) / params_.page_size);
    return static_cast<int32_t>(clamped<int64_t>(page, 0, paging.total_pages - 1));
  }

  REGARD_SM90 int32_t row_in_page(int row) const { return (step_.other.begin + row) % params_.page_size; }

  // Prefetches the page table for the next step, whose keys lie just before this one's.
  REGARD_SM90 void prefetch_next_pages() const {
    const IndexView& table = params_.problem.paging.table;
    const int32_t key = greater(step_.other.begin - 1 - lane() * (Tile::rows / warp_size), 0);
    const int64_t entry = step_.batch * table.outer_stride + key / params_.page_size * table.inner_stride;
    prefetch(static_cast<const char*>(table.data) + entry * size_of(table.dtype));
  }

  // Copies up to 32 rows. In lane n, `start` is the address of row `first + n`.
  template <bool Whole>
  REGARD_SM90 void copy_rows(const uint16_t* start, int dim, Tile& tile, int first) const {
    constexpr int rows_at_once = warp_size / lanes_per_row;
    const int holder = lane() / lanes_per_row;
    const int chunk = lane() % lanes_per_row;
    const uint32_t places[] = {tile.chunk_address(holder, chunk),
                               tile.chunk_address(holder, chunk + lanes_per_row)};
    const auto copy = [&](int row) {
      const auto* source = reinterpret_cast<const uint16_t*>(
                               __shfl_sync(all_lanes, reinterpret_cast<uintptr_t>(start), row + holder)) +
                           chunk * chunk_columns;
      unrolled<2 * Tile::panels>([&](int half) {
        const int column = half * panel_columns / 2;
        copy_chunk(places[half % 2] + (half / 2 * Tile::rows + first + row) * panel_row_bytes,
                   source + column,
                   Whole || (wanted_.contains(first + row + holder) && column + chunk * chunk_columns < dim));
      });
    };
    const int count = lesser(Tile::rows - first, warp_size);
#pragma unroll(Whole ? warp_size : 1)
    for (int row = 0; row < count; row += rows_at_once) copy(row);
  }

  const Params& params_;
  const Step& step_;
  Interval wanted_;
};

}  // namespace regard::hopper
