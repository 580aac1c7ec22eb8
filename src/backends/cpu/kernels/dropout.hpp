// Dropout's decisions for a tile, drawn for a vector of cells at a time.
#pragma once

#include "backends/cpu/kernels/visibility.hpp"

namespace regard::cpu::REGARD_ISA {

// One row's decisions: a bit in one word for each key. The four queries of a cell share the words.
struct KeptRow {
  const uint32_t* words = nullptr;  // null without dropout
  uint32_t bit = 0;

  REGARD_INLINE Floats operator()(Floats x, int column) const {
    if (words == nullptr) return x;
    return (load<Bits>(words + column) & bit) != 0 ? x : Floats{};
  }
};

class Kept {
 public:
  Kept(Scratch& scratch, const Dropout& dropout, int32_t batch, int rows, int columns)
      : dropout_(dropout), batch_(batch) {
    if (!dropout.active) return;
    PhiloxKey key = dropout.key();
    for (PhiloxKey& round_key : round_keys_) {
      round_key = key;
      key = {key.low + philox::key_step_0, key.high + philox::key_step_1};
    }
    words_ = take_matrix<uint32_t>(scratch, rows, columns + group_size);
  }

  void draw(const Tile& tile) {
    if (!dropout_.active) return;
    const uint32_t first_key = dropout_.origin_key + tile.keys.begin;
    const int lead = static_cast<int>(first_key % group_size);
    const int groups = ceil_div(lead + round_up(tile.columns(), lanes), group_size);

    int drawn = 0;
    const uint32_t* words_of_cell[4] = {};  // the cells of the present group of queries
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const uint32_t query = dropout_.origin_query + i;
      if (i == tile.panel.queries.begin || query % group_size == 0) {
        for (const uint32_t*& words : words_of_cell) words = nullptr;
      }
      const uint32_t*& words = words_of_cell[cell_of(query) % 4];
      if (words == nullptr) {
        draw_cells(head, cell_of(query), cell_of(first_key - lead), groups, words_[drawn]);
        words = words_[drawn++];
      }
      rows_[row] = {words + lead, 1U << 4 * place_in_cell(query)};
    });
  }

  KeptRow operator[](int row) const { return dropout_.active ? rows_[row] : KeptRow{}; }

 private:
  // Each 16 tokens make up 4 cells.
  static constexpr int group_size = 16;
  static constexpr uint32_t cell_numbers = cell_of(UINT32_MAX);  // keys wrap around at 2^32

  // `Dropout::keep_cell`, for a cell in each lane.
  REGARD_INLINE Bits keep_cells(int32_t head, uint32_t query_cell, Bits key_cells) const {
    Bits random[4] = {key_cells, splat(query_cell), splat(dropout_.origin_head + head),
                      splat(dropout_.origin_batch + batch_)};
#pragma GCC unroll 8
    for (const PhiloxKey& key : round_keys_) {
      const WideProduct first = multiply_wide(random[0], philox::multiplier_0);
      const WideProduct second = multiply_wide(random[2], philox::multiplier_1);
      random[0] = second.high ^ random[1] ^ key.low;
      random[1] = second.low;
      random[2] = first.high ^ random[3] ^ key.high;
      random[3] = first.low;
    }
    Bits keep = random[0] * Dropout::fraction_multiplier >> 16 >= dropout_.fraction ? splat(0xFFFFU) : Bits{};
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      if (n == 4) keep <<= 16;
      const Bits clear = ~splat(dropout_.planes[n % 4]);
      keep = (random[n % 4] & clear) | (keep & (random[n % 4] | clear));
    }
    return keep >> 16;
  }

  void draw_cells(int32_t head, uint32_t query_cell, uint32_t first_cell, int groups, uint32_t* words) const {
    uint32_t cells[(max_block_keys / group_size + 1) * 4 + 2 * lanes];
    for (int first = 0; first < 4 * groups; first += lanes) {
      const Bits key_cells = (first_cell + first + bits_as<Bits>(lane_numbers())) & cell_numbers;
      store(cells + first, keep_cells(head, query_cell, key_cells));
    }
    for (int group = 0; group < groups; ++group) {
      const auto four_cells = load<Bits>(cells + 4 * group);
      unrolled<group_size / lanes>([&]<int part>(std::integral_constant<int, part>) {
        const Bits cell =
            shuffle(four_cells, four_cells, [](int lane) { return cell_of(part * lanes + lane); });
        const auto place = generate<Bits>([](int lane) { return place_in_cell(part * lanes + lane); });
        store(words + group * group_size + part * lanes, cell >> place);
      });
    }
  }

  const Dropout& dropout_;
  int32_t batch_;
  PhiloxKey round_keys_[philox::rounds];
  Matrix<uint32_t> words_;
  KeptRow rows_[max_panel_rows];
};

}  // namespace regard::cpu::REGARD_ISA
