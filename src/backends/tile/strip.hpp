// Which tokens a block owns, and which tiles of the other side they see.
#pragma once

#include "backends/gpu/search.hpp"
#include "backends/tile/region.hpp"
#include "semantics/drafts.hpp"

namespace regard::tile {

struct Assignment {
  int32_t batch = 0;
  int32_t head = 0;  // of the block's own side
  int64_t tile = 0;  // may lie outside the sequence
  int32_t slice = 0;
};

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
  int32_t member = 0;  // of the group, where the block owns keys
  int32_t tile = 0;
  bool exists = false;
  bool masked = false;  // the mask or scattered segments may hide some of it
};

template <class Arch, Config config>
class Strip {
 public:
  static constexpr bool takes_drafts = config.general() && config.job == Job::out;

  REGARD_DEVICE Strip(const Params& params, const Assignment& assignment)
      : params_(params),
        sequence_(sequence_of(params.problem, assignment.batch)),
        batch_(assignment.batch),
        head_(assignment.head),
        first_(static_cast<int32_t>(assignment.tile < 0
                                        ? own().length
                                        : lesser<int64_t>(assignment.tile * config.rows, own().length))) {}

  REGARD_DEVICE bool empty() const { return first_ == own().length; }

  // Comes before all that follows, on a strip that is not empty.
  REGARD_DEVICE void survey() {
    static_assert(config.wave_rows() <= Arch::wave_size);
    if (Arch::lane() < config.wave_rows()) {
      const int row = Arch::wave() * config.wave_rows() + Arch::lane();
      Arch::store_shared(token_address(row), row < rows() ? own_token(row) : SegmentToken{});
    }
    Arch::wave_barrier();
    const Interval tokens{first_, first_ + rows()};
    Seen seen{band_mask().of_any(tokens), band_mask().of_all(tokens)};
    if (problem().segmented()) seen = seen_by_segments();
    if constexpr (takes_drafts) seen.by_all = seen.by_all & draft_tree().cache();
    if (config.owns_keys() && problem().heads == 0) seen = {};
    // Rows beyond the length do no harm unless they are summed.
    if ((config.can_share_dq() || config.does(Job::dbias)) && rows() < config.rows) seen.by_all = {};
    tiles_ = seen.by_any.tiles_touched(config.columns);
    whole_tiles_ = seen.by_all.tiles_covered(config.columns);
  }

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

  // A row of this wave, as the block numbers them. Without segments, every token has segment 0.
  REGARD_DEVICE SegmentToken row_token(int row) const {
    return Arch::template load_shared<SegmentToken>(token_address(row));
  }

  // The segment and the position of a token of the other side.
  REGARD_DEVICE SegmentToken column_token(int32_t index) const {
    if (problem().segmented()) return Arch::load(tokens_of(!config.owns_keys()) + index);
    return {0, position_of(index, !config.owns_keys())};
  }

  // Whether every row's interval covers the tile.
  REGARD_DEVICE bool is_whole(Step step) const { return whole_tiles_.contains(step.tile); }

  // The walk, which skips hidden tiles. All of a wave's lanes take it together.
  REGARD_DEVICE Step first_step() const { return step_from(0, tiles_.begin, tiles_.end); }
  REGARD_DEVICE Step step_after(Step step) const { return step_from(step.member, step.tile + 1, tiles_.end); }
  REGARD_DEVICE Step step_at(int32_t tile) const {
    return tiles_.contains(tile) ? step_from(0, tile, tile + 1) : Step{};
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

  REGARD_DEVICE Step step_from(int32_t member, int32_t tile, int32_t end) const {
    Step step = step_of_member(member, tile, end);
    if constexpr (config.owns_keys()) {
      REGARD_NO_UNROLL
      while (!step.exists && ++member < problem().group) step = step_of_member(member, tiles_.begin, end);
    }
    return step;
  }

  REGARD_DEVICE Step step_of_member(int32_t member, int32_t tile, int32_t end) const {
    return config.general() && params_.visibility.has_blocks() ? shown_step(member, tile, end)
                                                               : Step{member, tile, tile < end};
  }

  // Each lane looks at one of the next tiles.
  REGARD_DEVICE Step shown_step(int32_t member, int32_t tile, int32_t end) const {
    REGARD_NO_UNROLL
    for (; tile < end; tile += Arch::wave_size) {
      const Step mine{member, tile + Arch::lane()};
      const uint32_t summary = mine.tile < end ? summary_of(mine) : 0;
      if (const auto shown = Arch::ballot((summary & gpu::some_visible) != 0); shown != 0) {
        const int lane = Arch::lowest(shown);
        return {member, tile + lane, true, (Arch::shuffle(summary, lane) & gpu::some_hidden) != 0};
      }
    }
    return {};
  }

  REGARD_DEVICE uint32_t summary_of(Step step) const {
    static_assert(!config.general() || gpu::block_tokens % config.columns == 0);
    const int32_t other = step.tile * config.columns / gpu::block_tokens;
    uint32_t summary = 0;
    REGARD_UNROLL
    for (int row = 0; row < config.rows; row += gpu::block_tokens) {
      const int32_t own = (first_ + lesser(row, rows() - 1)) / gpu::block_tokens;
      summary |=
          params_.visibility.survey(problem(), batch_, query_head(step), config.owns_keys() ? other : own,
                                    config.owns_keys() ? own : other);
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
