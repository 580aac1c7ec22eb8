// Finds the sequence in which a block's partition begins, by a prefix sum over the sequences' lengths on the
// line (see schedule.hpp). Every block does this for itself, which is cheaper than one more launch.
#pragma once

#include "backends/decode/schedule.hpp"

namespace regard::decode {

// The whole block calls it together. It uses the start of shared memory as scratch, which is free again
// afterwards.
template <class Arch, int Waves>
class PartitionSearch {
 public:
  REGARD_DEVICE static Walk start_walk(const Params& params, int32_t partition) {
    const Schedule& schedule = params.schedule;
    const int32_t batch = params.problem.batch;
    if (schedule.sequence_length != 0) {
      const auto first =
          static_cast<int32_t>(partition * schedule.partition_length / schedule.sequence_length);
      return {partition, schedule.partition_length, int64_t{batch} * schedule.sequence_length, first,
              int64_t{first} * schedule.sequence_length};
    }

    if (schedule.by_sequence) return Walk::in_sequence(params, partition);

    // A search with one branch for each lane. Each round divides the candidate sequences among the lanes, and
    // keeps those of the first lane whose sequences end beyond the partition's start.
    Interval candidates{0, batch};
    int64_t start = 0;
    int64_t line_length = 0;
    int64_t partition_length = 0;
    do {
      const Interval mine = part_of(candidates, Arch::lane());
      const int64_t length = measure(params, mine, Waves > 1 && candidates.size() > Arch::wave_size);
      const int64_t end = start + arch::sum_up_to_lane<Arch>(length);
      if (line_length == 0) {
        line_length = arch::shuffle_wide<Arch>(end, Arch::wave_size - 1);
        partition_length = ceil_div<int64_t>(line_length, schedule.partitions);
      }
      const auto reaching = Arch::ballot(end > partition * partition_length);
      if (reaching == 0) return {};
      candidates = part_of(candidates, Arch::lowest(reaching));
      start = arch::shuffle_wide<Arch>(end - length, Arch::lowest(reaching));
    } while (candidates.size() > quicker_to_walk);
    return {partition, partition_length, line_length, candidates.begin, start};
  }

 private:
  static constexpr int quicker_to_walk = 2;

  REGARD_DEVICE static Interval part_of(Interval sequences, int lane) {
    const int64_t each = ceil_div(sequences.size(), Arch::wave_size);
    const auto at = [&](int n) {
      return static_cast<int32_t>(lesser<int64_t>(sequences.begin + n * each, sequences.end));
    };
    return {at(lane), at(lane + 1)};
  }

  // The length of these sequences on the line. Lane n of every wave is given the same sequences, and with
  // `shares` the waves divide them and add up their sums in shared memory.
  REGARD_DEVICE static int64_t measure(const Params& params, Interval sequences, bool shares) {
    int64_t length = 0;
    REGARD_NO_UNROLL
    for (int32_t n = shares ? Arch::wave() : 0; n < sequences.size(); n += Waves)
      length += work_of(params, sequences.begin + n).length();
    if (!shares) return length;
    const auto place = [](int wave) { return (wave * Arch::wave_size + Arch::lane()) * sizeof(int64_t); };
    Arch::store_shared(place(Arch::wave()), length);
    Arch::barrier();
    int64_t sum = 0;
    REGARD_UNROLL
    for (int wave = 0; wave < Waves; ++wave) sum += Arch::template load_shared<int64_t>(place(wave));
    Arch::barrier();
    return sum;
  }
};

}  // namespace regard::decode
