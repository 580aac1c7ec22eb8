// Which tokens a block owns, and which tiles of the other side they see.
#pragma once

#include "backends/gpu/list_search.hpp"
#include "backends/gpu/search.hpp"
#include "backends/tile/region.hpp"
#include "semantics/drafts.hpp"

namespace regard::tile {

// A block's place in the grid.
struct Assignment {
  int32_t batch = 0;
  int32_t head = 0;  // of the block's own side
  int64_t tile = 0;  // may lie outside the sequence
  int32_t slice = 0;
};

// The tiles of packed sequence n are numbered from offset / rows + n. That leaves room for each sequence's
// partial tile with no prefix sum, so a binary search of the offsets finds a block's sequence.
template <Config config>
REGARD_DEVICE Assignment assignment_of(const Params& params, int64_t block) {
  const Schedule& schedule = params.schedule;
  const int32_t slices = config.pieced() ? schedule.slices : 1;
  const auto slice = static_cast<int32_t>(block % slices);
  const auto [in_batch, rank] = schedule.order.find(block / slices);
  const int64_t tile = schedule.last_first ? schedule.tiles - 1 - rank : rank;
  const auto head = static_cast<int32_t>(in_batch % schedule.heads);

  const Side& own = config.owns_keys() ? params.problem.keys : params.problem.queries;
  if (!own.packed()) return {static_cast<int32_t>(in_batch / schedule.heads), head, tile, slice};
  const auto first_tile = [&](int32_t batch) {
    return clamped<int64_t>(own.offsets(batch), 0, own.capacity) / config.rows + batch;
  };
  const int32_t batch =
      gpu::last_where(params.problem.batch, [&](int32_t n) { return first_tile(n) <= tile; });
  return {batch, head, tile - first_tile(batch), slice};
}

// One tile of the other side, for one query head.
struct Step {
  int32_t member = 0;  // which query head of the group, where the block owns keys
  int32_t tile = 0;
  bool exists = false;
  bool masked = false;  // a mask or scattered segments may hide some of it
  int32_t entry = -1;   // its index in a block-sparse mask's `entries`, if there are any
};

template <class Arch, Config config>
class Strip {
 public:
  static constexpr bool takes_drafts = config.has_options() && config.job == Job::out;

  REGARD_DEVICE Strip(const Params& params, const Assignment& assignment)
      : params_(params),
        sequence_(sequence_of(params.problem, assignment.batch)),
        batch_(assignment.batch),
        head_(assignment.head),
        first_(static_cast<int32_t>(assignment.tile < 0
                                        ? own().length
                                        : lesser<int64_t>(assignment.tile * config.rows, own().length))) {}

  REGARD_DEVICE bool empty() const { return first_ == own().length; }

  // Finds what each own token sees, and so which tiles to visit and which need no masking. Call it before any
  // walk, and only if the strip is not empty.
  REGARD_DEVICE void survey() {
    static_assert(config.wave_rows() <= Arch::wave_size);
    if (Arch::lane() < config.wave_rows() && config.first_column(Arch::wave()) == 0) {
      const int row = config.first_row(Arch::wave()) + Arch::lane();
      Arch::store_shared(token_address(row), row < rows() ? own_token(row) : SegmentToken{});
    }
    Arch::wave_barrier();
    const Interval tokens{first_, first_ + rows()};
    Seen seen{band_mask().of_any(tokens), band_mask().of_all(tokens)};
    if (problem().segmented()) seen = seen_by_segments();
    if constexpr (takes_drafts) seen.by_all = seen.by_all & draft_tree().cache();
    if (config.owns_keys() && problem().heads == 0) seen = {};
    // Rows beyond the length are never written, so they need masking only in a kernel that sums over rows.
    constexpr bool sums_rows = config.can_share_dq() || config.can_add_terms() || config.does(Job::dbias);
    if (sums_rows && rows() < config.rows) seen.by_all = {};
    tiles_ = seen.by_any.tiles_touched(config.columns);
    whole_tiles_ = seen.by_all.tiles_covered(config.columns);
  }

  REGARD_DEVICE const Params& params() const { return params_; }
  REGARD_DEVICE const Problem& problem() const { return params_.problem; }
  REGARD_DEVICE bool has_scattered_segments() const { return params_.visibility.queries.blocks != nullptr; }
  REGARD_DEVICE DraftTree draft_tree() const { return {problem(), batch_, sequence_}; }
  REGARD_DEVICE int32_t batch() const { return batch_; }
  REGARD_DEVICE Span own() const { return config.owns_keys() ? sequence_.keys : sequence_.queries; }
  REGARD_DEVICE Span other() const { return config.owns_keys() ? sequence_.queries : sequence_.keys; }
  REGARD_DEVICE int32_t first_token() const { return first_; }
  REGARD_DEVICE int32_t rows() const { return lesser(config.rows, own().length - first_); }

  REGARD_DEVICE int32_t query_head(Step step) const {
    return config.owns_keys() ? head_ * problem().group + step.member : head_;
  }

  REGARD_DEVICE Region own_region(const Tensor& tensor, int32_t first_column = 0) const {
    const SegmentToken* tokens = problem().segmented() ? tokens_of(config.owns_keys()) : nullptr;
    return {tensor, batch_, head_, own(), first_, first_column, tokens};
  }
  REGARD_DEVICE Region other_region(const Tensor& tensor, Step step, int32_t first_column = 0) const {
    const int32_t head = config.owns_keys() ? query_head(step) : head_ / problem().group;
    // A tile that every row sees whole has no padding.
    const bool padded = problem().segmented() && (step.masked || !is_whole(step));
    return {tensor,
            batch_,
            head,
            other(),
            step.tile * config.columns,
            first_column,
            padded ? tokens_of(!config.owns_keys()) : nullptr};
  }

  // The token of one of this wave's rows, numbered within the block. Without segments, every token has
  // segment 0.
  REGARD_DEVICE SegmentToken row_token(int row) const {
    return Arch::template load_shared<SegmentToken>(token_address(row));
  }

  // The segment and the position of a token of the other side.
  REGARD_DEVICE SegmentToken column_token(int32_t index) const {
    if (problem().segmented()) return Arch::load(tokens_of(!config.owns_keys()) + index);
    return {0, position_of(index, !config.owns_keys())};
  }

  // The block-sparse mask's bits for this step, or null if it hides nothing there.
  REGARD_DEVICE const gpu::PackedBlockMask* block_mask(Step step) const {
    const int32_t mask = step.entry < 0 ? -1 : Arch::load(&lists().entries[step.entry].mask);
    return mask < 0 ? nullptr : lists().masks + mask;
  }

  // Whether every row's interval covers the tile.
  REGARD_DEVICE bool is_whole(Step step) const { return whole_tiles_.contains(step.tile); }

  // These iterate over the tiles that are not hidden. All of a wave's lanes must call them together.
  REGARD_DEVICE Step first_step() const { return step_from({0, tiles_.begin}, tiles_.end); }
  REGARD_DEVICE Step step_after(Step step) const {
    ++step.tile;
    return step_from(step, tiles_.end);
  }
  REGARD_DEVICE Step step_at(int32_t tile) const {
    return tiles_.contains(tile) ? step_from({0, tile}, tile + 1) : Step{};
  }

 private:
  struct Seen {
    Interval by_any, by_all;
  };

  REGARD_DEVICE static arch::SharedAddress token_address(int row) {
    constexpr SharedPlan shared(config);
    return shared.tokens + row * sizeof(SegmentToken);
  }

  REGARD_DEVICE BandMask band_mask() const {
    return config.owns_keys() ? sequence_.queries_seeing(problem().band)
                              : sequence_.keys_seen(problem().band);
  }

  REGARD_DEVICE int32_t position_of(int32_t index, bool is_key) const {
    return is_key ? index
                  : static_cast<int32_t>(lesser<int64_t>(int64_t{index} + sequence_.shift, INT32_MAX));
  }

  REGARD_DEVICE const SegmentToken* tokens_of(bool keys) const {
    return keys ? params_.visibility.keys.tokens + int64_t{batch_} * problem().keys.max_length
                : params_.visibility.queries.tokens + int64_t{batch_} * problem().queries.max_length;
  }

  REGARD_DEVICE SegmentToken own_token(int row) const {
    if (problem().segmented()) return Arch::load(tokens_of(config.owns_keys()) + first_ + row);
    return {0, position_of(first_ + row, config.owns_keys()), band_mask().of(first_ + row)};
  }

  REGARD_DEVICE Seen seen_by_segments() const {
    Seen seen{{INT32_MAX, 0}, {0, INT32_MAX}};
    REGARD_NO_UNROLL
    for (int row = Arch::lane(); row < rows(); row += Arch::wave_size) {
      const Interval sees = Arch::load(tokens_of(config.owns_keys()) + first_ + row).sees;
      seen.by_all = seen.by_all & sees;
      if (!sees.empty())
        seen.by_any = {lesser(seen.by_any.begin, sees.begin), greater(seen.by_any.end, sees.end)};
    }
    const auto least = [](int32_t value) { return arch::reduce<Arch>(value, arch::Least{}); };
    const auto greatest = [](int32_t value) { return arch::reduce<Arch>(value, arch::Greatest{}); };
    return {{least(seen.by_any.begin), greatest(seen.by_any.end)},
            {greatest(seen.by_all.begin), least(seen.by_all.end)}};
  }

  REGARD_DEVICE const gpu::BlockLists& lists() const {
    return config.owns_keys() ? params_.visibility.lists_by_key : params_.visibility.lists_by_query;
  }

  // The first step that is not before `from`, and whose tile is before `end`.
  REGARD_DEVICE Step step_from(Step from, int32_t end) const {
    REGARD_NO_UNROLL
    for (;; from = {from.member + 1, tiles_.begin}) {
      const Step step = step_of_member(from, end);
      if (!config.owns_keys() || step.exists || from.member + 1 >= problem().group) return step;
    }
  }

  REGARD_DEVICE Step step_of_member(Step from, int32_t end) const {
    if (config.general() && (params_.visibility.has_blocks() || problem().blocks.given()) && from.tile < end)
      return shown_step(from, end);
    return {from.member, from.tile, from.tile < end};
  }

  // Finds the next tile that the masks and segments leave visible. Each lane tests one of the coming tiles,
  // or with a block-sparse mask one in the coming listed blocks, and a vote picks the first.
  REGARD_DEVICE Step shown_step(Step from, int32_t end) const {
    constexpr int block_tiles = sparse_block_tokens / config.columns;
    const bool listed = problem().blocks.given();
    Step mine{from.member, from.tile + Arch::lane()};
    Interval row;
    if (listed) {
      row = Arch::load(lists().row(batch_, query_head(from), first_ / sparse_block_tokens));
      if (from.entry < 0)
        from.entry = gpu::first_entry_from<Arch>(lists().entries, row, from.tile / block_tiles);
      mine.entry = from.entry + Arch::lane() / block_tiles;
    }
    REGARD_NO_UNROLL
    for (;; mine.tile += Arch::wave_size) {
      if (listed) {
        mine.tile = mine.entry < row.end ? Arch::load(&lists().entries[mine.entry].other) * block_tiles +
                                               Arch::lane() % block_tiles
                                         : end;
      }
      const uint32_t summary = from.tile <= mine.tile && mine.tile < end ? summary_of(mine) : 0;
      if (const auto shown = Arch::ballot((summary & gpu::some_visible) != 0); shown != 0) {
        const auto first = [lane = Arch::lowest(shown)](uint32_t value) {
          return static_cast<int32_t>(Arch::shuffle(value, lane));
        };
        return {from.member, first(mine.tile), true, (first(summary) & gpu::some_hidden) != 0,
                first(mine.entry)};
      }
      if (Arch::any(mine.tile >= end)) return {};
      if (listed) mine.entry += Arch::wave_size / block_tiles;
    }
  }

  REGARD_DEVICE uint32_t summary_of(Step step) const {
    static_assert(!config.general() || gpu::block_tokens % config.columns == 0);
    static_assert(!config.general() || sparse_block_tokens % config.rows == 0);
    const int32_t other = step.tile * config.columns / gpu::block_tokens;
    const gpu::PackedBlockMask* mask = block_mask(step);
    uint32_t summary = 0;
    REGARD_UNROLL
    for (int row = 0; row < config.rows; row += gpu::block_tokens) {
      const int32_t own = (first_ + lesser(row, rows() - 1)) / gpu::block_tokens;
      const uint32_t by_list =
          mask != nullptr ? Arch::load(&mask->quarters[own % 2][other % 2]) : gpu::some_visible;
      const uint32_t by_rest =
          params_.visibility.survey(problem(), batch_, query_head(step), config.owns_keys() ? other : own,
                                    config.owns_keys() ? own : other);
      summary |= (by_list & by_rest & gpu::some_visible) | ((by_list | by_rest) & gpu::some_hidden);
    }
    return summary;
  }

  const Params& params_;
  Sequence sequence_;
  int32_t batch_;
  int32_t head_;
  int32_t first_;
  Interval tiles_, whole_tiles_;
};

}  // namespace regard::tile
