// Dropout's keep bits for a wave's tile. One Philox call decides a *cell* of 4 queries by 4 keys (see
// semantics/dropout.hpp). Each lane draws different cells, and `apply` gets the bits that it needs by
// shuffles.
#pragma once

#include "backends/tile/strip.hpp"

namespace regard::tile {

template <class Arch, Config config>
class KeepBits {
 public:
  using Scores = Tile<Arch, config.wave_rows(), config.wave_columns()>;

  REGARD_DEVICE void draw(const Strip<Arch, config>& strip, Step step, PhiloxKey key) {
    REGARD_UNROLL
    for (int word = 0; word < words; ++word) {
      const uint32_t cell = word * Arch::wave_size + Arch::lane();
      const uint32_t fragment = cell / fragment_cells;
      const uint32_t row = strip.first_token() + Arch::wave() * config.wave_rows() +
                           fragment / fragments_across * side + cell / cell_side % cell_side * 2;
      const uint32_t column =
          step.tile * config.columns + fragment % fragments_across * side + cell % cell_side * 2;
      cells_[word] = cell_at(strip.problem().dropout, key, strip.batch(), strip.query_head(step),
                             config.owns_keys() ? column : row, config.owns_keys() ? row : column);
    }
  }

  // Zeroes the elements that are dropped.
  REGARD_DEVICE void apply(Scores& tile) const {
    const int lane_cell = cell_in_tile(Scores::row(0), Scores::column(0));
    const int lane_bit = bit_in_cell(Scores::row(0), Scores::column(0));
    // Once the loops are unrolled, `held` and `cell` are constants.
    int held = -1;
    uint32_t bits = 0;
    tile.for_each([&](float& x, int r, int c) {
      const int cell = cell_in_tile(Scores::row_step(r), Scores::column_step(c));
      if (cell != held) {
        bits = Arch::shuffle(cells_[cell / Arch::wave_size], cell % Arch::wave_size + lane_cell) >> lane_bit;
        held = cell;
      }
      if ((bits & 1U << bit_in_cell(Scores::row_step(r), Scores::column_step(c))) == 0) x = 0;
    });
  }

 private:
  static constexpr int cell_side = 4;
  static constexpr int fragment_cells = side * side / (cell_side * cell_side);
  static constexpr int fragments_across = config.columns / side;
  static constexpr int words =
      ceil_div(config.wave_rows() / side * fragments_across * fragment_cells, Arch::wave_size);

  REGARD_DEVICE static constexpr int cell_in_tile(int row, int column) {
    return (row / side * fragments_across + column / side) * fragment_cells +
           static_cast<int>(cell_of(row % side) * cell_side + cell_of(column % side));
  }

  REGARD_DEVICE static constexpr int bit_in_cell(int row, int column) {
    return static_cast<int>(cell_side * place_in_cell(config.owns_keys() ? column : row) +
                            place_in_cell(config.owns_keys() ? row : column));
  }

  // The bits of the cell that begins at this query and key, before the origin is added.
  REGARD_DEVICE static uint32_t cell_at(const Dropout& dropout, PhiloxKey key, int32_t batch, int32_t head,
                                        uint32_t query, uint32_t first_key) {
    if ((dropout.origin_query | dropout.origin_key) % side == 0) {
      return dropout.keep_cell(key, batch, head, cell_of(dropout.origin_query + query),
                               cell_of(dropout.origin_key + first_key));
    }
    // With an origin that is not a multiple of 16, these elements lie in several of the generator's cells.
    const auto token_at = [](uint32_t first, int place) {
      return static_cast<int32_t>(first + place % 2 + place / 2 * 8);
    };
    uint32_t bits = 0;
    REGARD_NO_UNROLL
    for (int n = 0; n < cell_side * cell_side; ++n) {
      const bool keep =
          dropout.keep(key, batch, head, token_at(query, n / cell_side), token_at(first_key, n % cell_side));
      bits |= (keep ? 1U : 0U) << n;
    }
    return bits;
  }

  uint32_t cells_[words] = {};
};

}  // namespace regard::tile
