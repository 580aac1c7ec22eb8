// How a block's waves divide one work item.
#pragma once

#include "backends/decode/schedule.hpp"

namespace regard::decode {

// The waves form *teams*: in a wide block all are one team, and otherwise each wave is its own. Each fragment
// of 16 rows gets a team. If teams are left over, they take the same rows against other steps of each tile of
// keys, and the block merges their results at the end.
template <Tiling tiling>
struct WaveRoles {
  int32_t kv_head;
  int32_t first_row;
  int32_t rows;
  int row_bits;  // 2^row_bits teams take different rows against the same keys
  // How many teams take the same rows against different keys.
  int key_teams;

  REGARD_INLINE WaveRoles(const Params& params, const WorkItem& item, int32_t head_tile)
      : kv_head(head_tile / params.row_tiles),
        first_row(head_tile % params.row_tiles * tiling.rows()),
        rows(lesser(item.queries.size() * params.problem.group - first_row, tiling.rows())),
        row_bits(tiling.solo ? 0 : fragment_bits(rows)),
        key_teams(lesser(tiling.item_waves() >> row_bits, tiling.steps())) {}

  REGARD_INLINE int padded_rows() const { return arch::side << row_bits; }

  // A team's first row in the head tile, and its first step in a tile of keys.
  REGARD_INLINE int first_row_of(int team) const { return team * arch::side & (padded_rows() - 1); }
  REGARD_INLINE int first_step_of(int team) const { return team >> row_bits; }
  REGARD_INLINE bool employs(int team) const {
    return first_row_of(team) < rows && first_step_of(team) < key_teams;
  }

  // The offset in q of the head tile's nth row. Beyond the last row, it is the last row's.
  REGARD_INLINE int64_t query_offset(const Params& params, const WorkItem& item, int n) const {
    const Row row = params.parts.row_of(kv_head, first_row + lesser(n, rows - 1));
    return params.problem.q.offset(item.batch, row.head,
                                   item.sequence.queries.first_row + item.queries.begin + row.query);
  }
};

// Which columns a wave takes. A team's waves take fragments of 16 columns in turn, and `of_k` and `of_v` are
// how many each gets. A column here is 16 bits, and so two elements of e4m3.
template <class Arch, Tiling tiling>
struct Columns {
  static constexpr int of_k = tiling.k_width() / arch::side / tiling.column_waves();
  static constexpr int of_v = tiling.v_width() / arch::side / tiling.column_waves();

  REGARD_DEVICE static int team() { return tiling.wide() || tiling.solo ? 0 : Arch::wave(); }
  REGARD_DEVICE static int member() { return tiling.wide() ? Arch::wave() & (block_waves - 1) : 0; }
  // The first column of this wave's nth fragment.
  REGARD_DEVICE static int first(int n) { return (n * tiling.column_waves() + member()) * arch::side; }
};

}  // namespace regard::decode
