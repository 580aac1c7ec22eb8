// Which pairs of a tile are visible.
#pragma once

#include "backends/cpu/block_search.hpp"
#include "backends/cpu/kernels/rows.hpp"
#include "semantics/drafts.hpp"

namespace regard::cpu::REGARD_ISA {

// A panel, with the keys that any of its queries may see, and those that all of them may.
struct BoundedPanel {
  Panel panel;
  Interval any_sees;
  Interval all_see{0, INT32_MAX};

  BoundedPanel(const Problem& problem, const Entry& entry, const Panel& panel) : panel(panel) {
    if (!problem.segmented()) {
      const auto seen = entry.sequence.keys_seen(problem.band);
      any_sees = seen.of_any(panel.queries);
      all_see = seen.of_all(panel.queries);
      return;
    }
    for (int32_t i = panel.queries.begin; i < panel.queries.end; ++i) {
      const Interval sees = entry.query_tokens[i].sees;
      any_sees = hull(any_sees, sees);
      all_see = all_see & sees;
    }
  }
};

// Extends the keys downwards to the start of a vector.
REGARD_INLINE Interval aligned(Interval keys) {
  return keys.empty() ? Interval{} : Interval{keys.begin / lanes * lanes, keys.end};
}

// Column 0 is the first key, which starts a vector. The last vector may reach beyond the keys.
struct Tile {
  Panel panel;
  Interval keys;

  int rows() const { return panel.rows(); }
  int columns() const { return keys.size(); }
};

class Visibility {
 public:
  Visibility(Scratch& scratch, const Problem& problem, const Entry& entry)
      : problem_(problem),
        entry_(entry),
        compares_segments_(problem.segmented() && !problem.segments_are_runs()),
        tree_(problem, entry.batch, entry.sequence),
        mask_(scratch, problem.mask, max_block_keys) {}

  // The tile that covers all that a panel sees of a block. It has no keys where that is nothing.
  Tile trim(const BoundedPanel& bounded, Interval block) {
    const Tile tile{bounded.panel, aligned(bounded.any_sees & block)};
    partial_vectors_ = 0;
    if (tile.keys.empty()) return tile;
    const Listing listing = problem_.blocks.given() ? look_up(tile) : Listing::whole;
    if (listing == Listing::absent) return {tile.panel, {}};
    const bool inside =
        (bounded.all_see & tree_.cache() & tile.keys).size() == round_up(tile.columns(), lanes);
    if (inside && listing == Listing::whole && !compares_segments_ && !problem_.mask.given()) return tile;

    mark_intervals(tile);
    if (listing == Listing::partial) apply_block_masks(tile);
    if (compares_segments_) compare_segments(tile);
    if (problem_.mask.given()) apply_mask(tile);
    if (tile.keys.end > tree_.cache().end) hide_other_branches(tile);
    return summarise(tile);
  }

  // Sets the scores of hidden pairs to -inf, in the tile last trimmed.
  void hide(const Tile& tile, Matrix<float> scores) const {
    const int rows = tile.rows();
    for (uint64_t left = partial_vectors_; left != 0; left &= left - 1) {
      const int column = __builtin_ctzll(left) * lanes;
      const uint64_t* visible = bits_[column / 64];
      for (int row = 0; row < rows; ++row) {
        float* x = scores[row] + (column - skipped_);
        const auto bits = static_cast<uint32_t>(visible[row] >> column % 64);
        store(x, select_by_bits(bits, load<Floats>(x), splat(-infinity)));
      }
    }
  }

 private:
  // What a block-sparse mask leaves of a tile.
  enum class Listing : uint8_t { absent, partial, whole };
  static constexpr int32_t unlisted = BlockRow::none - 1;  // in place of a mask's number

  static uint64_t lowest_bits(int count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << greater(count, 0)) - 1;
  }

  static int words_in(const Tile& tile) { return ceil_div(tile.columns(), 64); }

  void mark_intervals(const Tile& tile) {
    int32_t begins[max_panel_rows];
    int32_t ends[max_panel_rows];
    tile.panel.for_each_row([&](int row, int32_t, int32_t i) {
      const Interval sees = entry_.query(problem_.band, i).sees;
      begins[row] = clamped(sees.begin - tile.keys.begin, 0, tile.columns());
      ends[row] = clamped(sees.end - tile.keys.begin, 0, tile.columns());
    });
    const int rows = tile.rows();
    for (int word = 0; word < words_in(tile); ++word) {
      for (int row = 0; row < rows; ++row) {
        bits_[word][row] = lowest_bits(ends[row] - 64 * word) & ~lowest_bits(begins[row] - 64 * word);
      }
    }
  }

  Listing look_up(const Tile& tile) {
    const auto [heads, queries] = tile.panel;
    bool any = false;
    bool all = true;
    for (int n = 0; n < heads.size(); ++n) {
      const BlockRow row(problem_, entry_.batch, heads.begin + n, queries.begin / sparse_block_tokens);
      const Interval entries = entries_in(problem_, row, tile.keys.tiles_touched(sparse_block_tokens));
      block_masks_[n] = entries.empty() ? unlisted : row.mask(entries.begin);
      any = any || block_masks_[n] != unlisted;
      all = all && block_masks_[n] == BlockRow::none;
    }
    if (!any) return Listing::absent;
    return all ? Listing::whole : Listing::partial;
  }

  void apply_block_masks(const Tile& tile) {
    const View& masks = problem_.blocks.masks;
    const int64_t step = masks.column_stride;
    tile.panel.for_each_row([&](int row, int32_t head, int32_t i) {
      const int32_t mask = block_masks_[head - tile.panel.heads.begin];
      for (int word = 0; mask != BlockRow::none && word < words_in(tile); ++word) {
        uint64_t shown = 0;
        if (mask != unlisted) {
          const int count = lesser(tile.columns() - 64 * word, 64);
          const auto* flags = masks.at<uint8_t>(masks.offset(
              0, mask, i % sparse_block_tokens, tile.keys.begin % sparse_block_tokens + 64 * word));
          if (step == 1) shown = nonzero_bytes(flags, count);
          for (int n = 0; step != 1 && n < count; ++n) shown |= uint64_t{flags[n * step] != 0} << n;
        }
        bits_[word][row] &= shown;
      }
    });
  }

  // `regard::sees`, for a vector of keys at a time.
  void compare_segments(const Tile& tile) {
    const int32_t* segments = entry_.key_segments + tile.keys.begin;
    const int32_t* positions = entry_.key_positions + tile.keys.begin;
    tile.panel.for_each_row([&](int row, int32_t, int32_t i) {
      const SegmentToken query = entry_.query_tokens[i];
      const auto lowest =
          static_cast<int32_t>(greater<int64_t>(query.position - problem_.band.left, INT32_MIN));
      const auto highest =
          static_cast<int32_t>(lesser<int64_t>(query.position + problem_.band.right, INT32_MAX));
      for (int word = 0; word < words_in(tile); ++word) {
        uint64_t seen = 0;
        for (int column = 64 * word; column < lesser(64 * word + 64, tile.columns()); column += lanes) {
          const auto position = load<Ints>(positions + column);
          const Ints sees =
              (load<Ints>(segments + column) == query.segment) & (position >= lowest) & (position <= highest);
          seen |= uint64_t{lane_bits(sees)} << column % 64;
        }
        bits_[word][row] &= seen;
      }
    });
  }

  void apply_mask(const Tile& tile) {
    mask_.list_pairs(entry_, tile.panel, tile.keys);
    for (int word = 0; word < words_in(tile); ++word) {
      const int count = lesser(tile.columns() - 64 * word, 64);
      for (int row = 0; row < mask_.count(); ++row) {
        bits_[word][row] &= nonzero_bytes(mask_.row<uint8_t>(row) + 64 * word, count);
      }
    }
  }

  void hide_other_branches(const Tile& tile) {
    tile.panel.for_each_row([&](int row, int32_t, int32_t i) {
      for (int32_t j = greater(tile.keys.begin, tree_.cache().end); j < tile.keys.end; ++j) {
        const int column = j - tile.keys.begin;
        bits_[column / 64][row] &= ~(uint64_t{tree_.hides(i, j)} << column % 64);
      }
    });
  }

  // Drops the keys at both ends that no row sees, and notes the vectors in which some pair is hidden.
  Tile summarise(const Tile& tile) {
    const int rows = tile.rows();
    Interval seen;
    uint64_t seen_by_all[max_block_keys / 64];
    for (int word = 0; word < words_in(tile); ++word) {
      uint64_t any = 0;
      uint64_t all = ~uint64_t{0};
      for (int row = 0; row < rows; ++row) {
        any |= bits_[word][row];
        all &= bits_[word][row];
      }
      seen_by_all[word] = all;
      if (any != 0)
        seen = hull(seen, {64 * word + __builtin_ctzll(any), 64 * word + 64 - __builtin_clzll(any)});
    }
    seen = aligned(seen);
    for (int column = seen.begin; column < seen.end; column += lanes) {
      const bool partial = (~seen_by_all[column / 64] >> column % 64 & lowest_bits(lanes)) != 0;
      partial_vectors_ |= uint64_t{partial} << column / lanes;
    }
    skipped_ = seen.begin;
    return {tile.panel, {tile.keys.begin + seen.begin, tile.keys.begin + seen.end}};
  }

  const Problem& problem_;
  const Entry& entry_;
  bool compares_segments_;
  DraftTree tree_;
  Rows mask_;
  int32_t block_masks_[max_panel_rows];  // of each head of the tile
  // These count columns from `skipped_` keys before the trimmed tile.
  uint64_t bits_[max_block_keys / 64][max_panel_rows];
  uint64_t partial_vectors_ = 0;
  int skipped_ = 0;
};

}  // namespace regard::cpu::REGARD_ISA
