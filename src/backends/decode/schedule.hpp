// Which keys a block reads. The device works this out from the current lengths, so one graph serves any
// batch.
//
// This is split-KV, balanced as in stream-K:
//   sweep      up to `queries_per_sweep` of one sequence's queries, against all the keys that they see
//   stretch    the unit of cost: as many of a sweep's keys as take a fixed time. It is usually one tile
//   line       all the sweeps of the batch laid end to end, measured in stretches
//   partition  one of the equal pieces of the line. A block runs one partition for one head tile
//   work item  what a block does of one sweep in one go
// A sweep that has several work items is *split*. Each item then writes a *part*, to be merged later.
#pragma once

#include "backends/decode/params.hpp"
#include "semantics/sequence.hpp"

namespace regard::decode {

struct Sweep {
  int32_t stretch_keys = 0;
  int32_t stretches = 0;  // an upper bound, under a window
  int32_t length = 1;     // on the line
};

// A sequence's sweeps. All but the last have `queries_per_sweep` queries, and are described by `full`.
struct SequenceWork {
  Sequence sequence;
  Interval keys;  // that any query sees
  int32_t sweeps = 1;
  Sweep full, last;

  REGARD_INLINE int64_t length() const { return int64_t{sweeps - 1} * full.length + last.length; }
};

REGARD_INLINE SequenceWork work_of(const Params& params, int32_t batch) {
  const Problem& problem = params.problem;
  const Sequence sequence = sequence_of(problem, batch);
  const int32_t queries = sequence.queries.length;
  if (queries == 0) return {sequence};
  Interval keys{0, sequence.keys.length};
  if (problem.band.bounded()) keys = sequence.keys_seen(problem.band).of_any({0, queries});

  const Schedule& schedule = params.schedule;
  const int32_t most = schedule.queries_per_sweep.value();
  const auto sweep_of = [&](int32_t count) {
    const Schedule::Pace& pace = schedule.paces[fragment_bits(count * problem.group)];
    const int64_t in_band = problem.band.left + problem.band.right + count;
    const int32_t stretches =
        pace.stretch_keys.units_in(static_cast<int32_t>(lesser<int64_t>(keys.size(), in_band)));
    return Sweep{pace.stretch_keys.value(), stretches, schedule.sweep_length(stretches, pace)};
  };
  const int32_t sweeps = schedule.queries_per_sweep.units_in(queries);
  return {sequence, keys, sweeps, sweeps > 1 ? sweep_of(most) : Sweep{},
          sweep_of(queries - (sweeps - 1) * most)};
}

struct WorkItem {
  int32_t batch = 0;
  Sequence sequence;
  Interval queries, keys;
  int32_t part = 0;  // its place among the items of its sweep
  int32_t parts = 1;
  int32_t first_buffer = 0;  // the buffer of part 0, if the sweep is split
};

// Iterates over the work items of one partition.
class Walk {
 public:
  Walk() = default;

  // `batch` is a sequence that begins on the line no later than the partition does, and `start` is where it
  // begins.
  REGARD_INLINE Walk(int32_t partition, int64_t partition_length, int64_t line_length, int32_t batch,
                     int64_t start)
      : partition_(partition),
        batch_(batch),
        partition_length_(partition_length),
        start_(start),
        position_(partition * partition_length),
        end_(lesser(position_ + partition_length, line_length)) {}

  // For `Schedule::by_sequence`. The line is laid out as if all sequences were like this partition's.
  REGARD_INLINE static Walk in_sequence(const Params& params, int32_t partition) {
    const Divisor& each = params.schedule.partitions_per_sequence;
    const int32_t batch = partition / each;
    const int64_t length = work_of(params, batch).length();
    const int64_t partition_length = ceil_div<int64_t>(length, each.value());
    const int64_t start = partition_length * batch * each.value();
    return {partition, partition_length, start + length, batch, start};
  }

  REGARD_INLINE bool next(const Params& params, WorkItem& item) {
    while (position_ < end_) {
      const SequenceWork work = work_of(params, batch_);
      const int64_t offset = position_ - start_;
      if (offset >= work.length()) {
        start_ += work.length();
        ++batch_;
        continue;
      }
      const auto number = static_cast<int32_t>(
          work.sweeps == 1 ? 0 : lesser<int64_t>(offset / work.full.length, work.sweeps - 1));
      const Sweep sweep = number + 1 < work.sweeps ? work.full : work.last;
      const int64_t sweep_start = start_ + int64_t{number} * work.full.length;
      const Split split = params.schedule.splits_freely() ? free_split(sweep.stretches, sweep_start)
                                                          : fixed_split(params, sweep.stretches, sweep_start);
      const bool is_mine = split.part < split.parts && sweep_start + split.stretches.begin < end_;
      position_ = sweep_start + (split.part + 1 < split.parts ? split.stretches.end : sweep.length);
      if (is_mine) item = item_of(params, work, number, sweep.stretch_keys, split);
      if (position_ == start_ + work.length()) {
        start_ = position_;
        ++batch_;
      }
      if (is_mine) return true;
    }
    return false;
  }

 private:
  // The first part of a sweep that begins at or after `position_`. If there is none, `part` equals `parts`.
  struct Split {
    Interval stretches;
    int32_t part = 0;
    int32_t parts = 1;
    int32_t first_buffer = 0;
  };

  // A sweep with n parts uses the n buffers from 2 * first_partition on. The next split sweep begins at least
  // n - 1 partitions later, so its buffers begin at least 2n - 2 >= n later, and the two ranges never
  // overlap.
  REGARD_INLINE Split free_split(int32_t stretches, int64_t sweep_start) const {
    const auto first = static_cast<int32_t>(position_ - sweep_start);
    if (first == 0 && sweep_start + stretches <= end_) return {{0, stretches}};
    if (first >= stretches) return {.part = 1};
    const auto first_partition = static_cast<int32_t>(sweep_start / partition_length_);
    const auto last_partition = static_cast<int32_t>((sweep_start + stretches - 1) / partition_length_);
    return {{first, static_cast<int32_t>(lesser<int64_t>(stretches, end_ - sweep_start))},
            partition_ - first_partition,
            last_partition - first_partition + 1,
            2 * first_partition};
  }

  // Cuts a sweep into equal parts by its own length. A part belongs to the partition in which it begins.
  // Whenever this splits anything, a stretch is one tile.
  REGARD_INLINE Split fixed_split(const Params& params, int32_t tiles, int64_t sweep_start) const {
    if (params.buffers_per_sequence < 2) return {{0, tiles}, position_ == sweep_start ? 0 : 1};
    const int32_t part_tiles = greater(ceil_div(tiles, params.schedule.parts_allowed(tiles)), 1);
    const int32_t part = ceil_div(static_cast<int32_t>(position_ - sweep_start), part_tiles);
    return {{part * part_tiles, lesser((part + 1) * part_tiles, tiles)},
            part,
            greater(ceil_div(tiles, part_tiles), 1),
            batch_ * params.buffers_per_sequence};
  }

  REGARD_INLINE WorkItem item_of(const Params& params, const SequenceWork& work, int32_t sweep,
                                 int32_t stretch_keys, const Split& split) const {
    const Sequence& sequence = work.sequence;
    const int32_t most = params.schedule.queries_per_sweep.value();
    const int32_t first = sweep * most;
    const Interval queries{first, first + lesser(most, sequence.queries.length - first)};
    const Interval seen =
        work.sweeps > 1 ? sequence.keys_seen(params.problem.band).of_any(queries) : work.keys;
    const auto key_at = [&](int64_t stretch) {
      return static_cast<int32_t>(lesser<int64_t>(seen.begin + stretch * stretch_keys, seen.end));
    };
    const Interval keys{key_at(split.stretches.begin), key_at(split.stretches.end)};
    return {batch_, sequence, queries, keys, split.part, split.parts, split.first_buffer};
  }

  int32_t partition_ = 0;
  int32_t batch_ = 0;
  int64_t partition_length_ = 0;
  int64_t start_ = 0;  // where sequence `batch_` begins on the line
  int64_t position_ = 0;
  int64_t end_ = 0;
};

}  // namespace regard::decode
