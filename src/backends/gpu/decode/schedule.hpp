// Which keys a block reads, worked out on the device from the lengths of the moment.
//
// A *pass* takes a sequence's queries, or as many as fit, over its tiles of keys. All passes are laid end
// to end on a line, one unit for each tile and one for finishing, and the line is cut into equal *shares*.
// What a block does of one pass in one go is a *piece*.
#pragma once

#include "backends/gpu/decode/params.hpp"
#include "semantics/sequence.hpp"

namespace regard::gpu::decode {

// One sequence's stretch of the line.
struct Stretch {
  Sequence sequence;
  Interval keys;  // that any query sees
  int32_t tiles = 0;
  int32_t passes = 1;
  int32_t pass_length = 1;

  REGARD_INLINE int64_t length() const { return int64_t{passes} * pass_length; }
};

REGARD_INLINE Stretch stretch_of(const Params& params, int32_t batch) {
  const Problem& problem = params.problem;
  const Sequence sequence = sequence_of(problem, batch);
  const int32_t queries = sequence.queries.length;
  if (queries == 0) return {sequence};
  Interval keys{0, sequence.keys.length};
  if (problem.band.bounded()) keys = sequence.keys_seen(problem.band).of_any({0, queries});
  const Schedule& schedule = params.schedule;
  const int32_t tiles = schedule.tile_keys.units_in(keys.size());
  return {sequence, keys, tiles, schedule.queries_per_pass.units_in(queries), schedule.pass_length(tiles)};
}

struct Piece {
  int32_t batch = 0;
  Sequence sequence;
  Interval queries, keys;
  int32_t part = 0;  // its place among the pieces of its pass
  int32_t parts = 1;
  int64_t first_slot = 0;  // with more than one part
};

// Gives out the pieces of one share.
class Walk {
 public:
  Walk() = default;

  // The search begins at `batch`, whose stretch starts at `start`, no later than the share does.
  REGARD_INLINE Walk(int32_t share, int64_t share_length, int64_t line_length, int32_t batch, int64_t start)
      : share_(share),
        batch_(batch),
        share_length_(share_length),
        start_(start),
        position_(share * share_length),
        end_(lesser(position_ + share_length, line_length)) {}

  REGARD_INLINE bool next(const Params& params, Piece& piece) {
    while (position_ < end_) {
      const Stretch stretch = stretch_of(params, batch_);
      const int64_t offset = position_ - start_;
      if (offset >= stretch.length()) {
        start_ += stretch.length();
        ++batch_;
        continue;
      }
      const auto pass = static_cast<int32_t>(stretch.passes == 1 ? 0 : offset / stretch.pass_length);
      const int64_t pass_start = start_ + int64_t{pass} * stretch.pass_length;
      const Cut cut = params.schedule.cuts_freely() ? free_cut(stretch.tiles, pass_start)
                                                    : fixed_cut(params, stretch.tiles, pass_start);
      const bool is_mine = cut.part < cut.parts && pass_start + cut.tiles.begin < end_;
      position_ = pass_start + (cut.part + 1 < cut.parts ? cut.tiles.end : stretch.pass_length);
      if (!is_mine) continue;
      piece = piece_of(params, stretch, pass, cut);
      return true;
    }
    return false;
  }

 private:
  // The first part of a pass that starts at the position or later. With none left, `part` is `parts`.
  struct Cut {
    Interval tiles;
    int32_t part = 0;
    int32_t parts = 1;
    int64_t first_slot = 0;
  };

  // A pass cut in n keeps the slots from twice its first share on. The next to be cut starts at least
  // n - 1 shares later, so the two never meet.
  REGARD_INLINE Cut free_cut(int32_t tiles, int64_t pass_start) const {
    const auto first = static_cast<int32_t>(position_ - pass_start);
    if (first == 0 && pass_start + tiles <= end_) return {{0, tiles}};
    if (first >= tiles) return {.part = 1};
    const auto first_share = static_cast<int32_t>(pass_start / share_length_);
    const auto last_share = static_cast<int32_t>((pass_start + tiles - 1) / share_length_);
    return {{first, static_cast<int32_t>(lesser<int64_t>(tiles, end_ - pass_start))},
            share_ - first_share,
            last_share - first_share + 1,
            int64_t{2} * first_share};
  }

  REGARD_INLINE Cut fixed_cut(const Params& params, int32_t tiles, int64_t pass_start) const {
    if (params.parts.slots_per_sequence < 2) return {{0, tiles}, position_ == pass_start ? 0 : 1};
    const int32_t part_tiles = greater(ceil_div(tiles, params.schedule.parts_allowed(tiles)), 1);
    const int32_t part = ceil_div(static_cast<int32_t>(position_ - pass_start), part_tiles);
    return {{part * part_tiles, lesser((part + 1) * part_tiles, tiles)},
            part,
            greater(ceil_div(tiles, part_tiles), 1),
            int64_t{batch_} * params.parts.slots_per_sequence};
  }

  REGARD_INLINE Piece piece_of(const Params& params, const Stretch& stretch, int32_t pass,
                               const Cut& cut) const {
    const auto key_at = [&](int64_t tile) {
      const int64_t key = stretch.keys.begin + tile * params.schedule.tile_keys.value();
      return static_cast<int32_t>(lesser<int64_t>(key, stretch.keys.end));
    };
    const Sequence& sequence = stretch.sequence;
    const int32_t most = params.schedule.queries_per_pass.value();
    const int32_t first = pass * most;
    const Interval queries{first, first + lesser(most, sequence.queries.length - first)};
    Interval keys{key_at(cut.tiles.begin), key_at(cut.tiles.end)};
    if (stretch.passes > 1) keys = keys & sequence.keys_seen(params.problem.band).of_any(queries);
    return {batch_, sequence, queries, keys, cut.part, cut.parts, cut.first_slot};
  }

  int32_t share_ = 0;
  int32_t batch_ = 0;
  int64_t share_length_ = 0;
  int64_t start_ = 0;  // of the stretch of `batch_`
  int64_t position_ = 0;
  int64_t end_ = 0;
};

}  // namespace regard::gpu::decode
