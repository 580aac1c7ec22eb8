// The order in which a block goes through its sequences and query tiles, and the masking of a tile by
// position.
#pragma once

#include "backends/short/tokens.hpp"
#include "semantics/sequence.hpp"

namespace regard::short_keys {

struct Step {
  int32_t batch = 0;
  int32_t first_tile = 0;
  Sequence sequence;
  // Offsets of the stages that hold its tokens.
  uint32_t query_stage = 0, key_stage = 0;
};

class Walk {
 public:
  // The shuffle tells the compiler that the wave's number is uniform, so branches on it do not diverge.
  template <class Arch>
  REGARD_DEVICE static Walk of(const Params& params, int64_t block) {
    return {params, static_cast<int32_t>(block), static_cast<int>(Arch::shuffle(Arch::wave(), 0))};
  }

  REGARD_DEVICE int wave() const { return wave_; }
  REGARD_DEVICE int32_t tile_part() const { return tile_part_; }
  REGARD_DEVICE int32_t batch_part() const { return batch_part_; }
  REGARD_DEVICE Interval tiles() const {
    const int32_t first = tile_part_ * schedule_.part_tiles;
    return {first, lesser(first + schedule_.part_tiles, schedule_.query_tiles)};
  }

  REGARD_DEVICE Step first_step() const { return {batch_part_, tiles().begin, sequence(batch_part_)}; }

  REGARD_DEVICE Step after(Step step) const {
    step.query_stage = schedule_.shared.query_stage_bytes - step.query_stage;
    if (!ends_sequence(step)) {
      step.first_tile += schedule_.step_tiles;
      return step;
    }
    step.key_stage = schedule_.shared.key_stage_bytes - step.key_stage;
    step.first_tile = tiles().begin;
    step.batch += schedule_.batch_parts;
    if (exists(step)) step.sequence = sequence(step.batch);
    return step;
  }

  REGARD_DEVICE bool exists(const Step& step) const { return step.batch < problem_.batch; }
  REGARD_DEVICE bool begins_sequence(const Step& step) const { return step.first_tile == tiles().begin; }
  REGARD_DEVICE bool ends_sequence(const Step& step) const {
    return step.first_tile + schedule_.step_tiles >= tiles().end;
  }
  REGARD_DEVICE bool needs_new_table(const Step& step) const {
    return has_table(problem_) && begins_sequence(step) &&
           (step.batch == batch_part_ || !table_is_shared(problem_));
  }

  REGARD_DEVICE int32_t head_of(int32_t tile) const {
    return kv_head_ * problem_.group + tile / schedule_.head_tiles;
  }
  REGARD_DEVICE int32_t first_query_of(int32_t tile) const { return tile % schedule_.head_tiles * side; }

  // The step's nth tile.
  REGARD_DEVICE Rows queries(const Step& step, int n) const {
    const int32_t tile = step.first_tile + n;
    const int32_t first = first_query_of(tile);
    const bool exists = n < schedule_.step_tiles && tile < tiles().end;
    return {step.batch, head_of(tile), first,
            exists ? lesser(step.sequence.queries.length - first, side) : 0};
  }

  REGARD_DEVICE Rows keys(const Step& step, int tile) const {
    return {step.batch, kv_head_, tile * side, lesser(step.sequence.keys.length - tile * side, side)};
  }

 private:
  // Heads go fastest, since they are neighbours in the usual layout.
  REGARD_DEVICE Walk(const Params& params, int32_t block, int wave)
      : problem_(params.problem),
        schedule_(params.schedule),
        kv_head_(block % schedule_.kv_heads),
        tile_part_(block / schedule_.kv_heads % schedule_.tile_parts),
        batch_part_(block / schedule_.kv_heads / schedule_.tile_parts),
        wave_(wave) {}

  // `sequence_of`, without the code for packed tokens.
  REGARD_DEVICE Sequence sequence(int32_t batch) const {
    const auto span = [batch](Side unpacked) {
      unpacked.offsets = {};
      return span_of(unpacked, batch);
    };
    const Span queries = span(problem_.queries);
    const Span keys = span(problem_.keys);
    return {queries, keys, shift_between(problem_, queries.length, keys.length)};
  }

  const Problem& problem_;
  const Schedule& schedule_;
  int32_t kv_head_, tile_part_, batch_part_;
  int wave_;
};

// A step's keys and values in shared memory.
template <class Arch, class T, int Dim>
class KeysAndValues {
 public:
  REGARD_DEVICE KeysAndValues(const Params& params, const Step& step)
      : start_(params.schedule.shared.keys + step.key_stage) {}

  REGARD_DEVICE Tokens<Arch, T, Dim> k(int tile) const { return {start_ + tile * key_tile_bytes(Dim), 0}; }
  REGARD_DEVICE Tokens<Arch, T, Dim> v(int tile) const { return {start_ + tile * key_tile_bytes(Dim), 1}; }

  REGARD_DEVICE void fetch(const Problem& problem, const Rows& keys) const {
    k(keys.first / side).fetch(problem.k, keys, problem.dim);
    v(keys.first / side).fetch(problem.v, keys, problem.dim_v);
  }

 private:
  arch::SharedAddress start_;
};

// Masking by causality, the window and the lengths: which keys a tile of queries sees, or which queries see a
// tile of keys. Rows beyond the sequence see nothing.
template <class Arch>
class Sight {
 public:
  REGARD_DEVICE Sight(const BandMask& mask, const Rows& rows) {
    if (rows.empty()) return;
    if (mask.band.bounded()) {
      any_ = mask.of_any(rows.indices());
      all_ = mask.of_all(rows.indices());
      REGARD_UNROLL
      for (int r = 0; r < lane_rows; ++r) of_row_[r] = mask.of(rows.first + Fragment::row(r));
    } else {
      any_ = all_ = {0, mask.others};
      REGARD_UNROLL
      for (Interval& seen : of_row_) seen = all_;
    }
    if (rows.count == side) return;
    all_ = {};
    REGARD_UNROLL
    for (int r = 0; r < lane_rows; ++r) {
      if (Fragment::row(r) >= rows.count) of_row_[r] = {};
    }
  }

  // The other side's tiles of which some row sees something.
  REGARD_DEVICE Interval tiles() const { return any_.tiles_touched(side); }

  // Sets the hidden scores to -inf. Their columns are the other side's tokens from `first` on.
  template <int Columns>
  REGARD_DEVICE void hide(Tile<Arch, side, Columns>& scores, int32_t first) const {
    if (all_.begin <= first && first + Columns <= all_.end) return;
    const int32_t lane_first = first + scores.column(0);
    scores.for_each([&](float& x, int r, int c) {
      const Interval seen{of_row_[r].begin - lane_first, of_row_[r].end - lane_first};
      x = seen.contains(scores.column_step(c)) ? x : -infinity;
    });
  }

 private:
  using Fragment = Tile<Arch, side, side>;
  static constexpr int lane_rows = Fragment::lane_rows;

  Interval any_, all_;
  Interval of_row_[lane_rows];
};

}  // namespace regard::short_keys
