// Makes a copy of each side's offsets (cu_seqlens) that is in range and sorted, which every later kernel
// relies on. An offset is *sound* if it is in range, and in order with all the others that are in range. Any
// other is replaced, so that the sequences beside it cover the rows between the sound ones. The call's last
// kernel reports those sequences.
#pragma once

#include "arch/kernel.hpp"
#include "arch/launcher.hpp"
#include "base/view.hpp"

namespace regard::gpu {

struct alignas(8) RepairedOffset {
  int32_t value;
  int32_t sound;
};

struct OffsetsParams {
  static constexpr int waves = 8;

  struct Offsets {
    IndexView given;
    int32_t capacity = 0;
    RepairedOffset* repaired = nullptr;  // null for a lone sequence, which has no neighbour to harm

    // Under a reused work list the copy is an earlier run's, so this also compares it with the given offset.
    REGARD_INLINE bool is_sound(int64_t n) const {
      if (repaired != nullptr) return repaired[n].sound != 0 && repaired[n].value == given(n);
      return given(n) >= (n > 0 ? given(0) : 0) && given(n) <= capacity;
    }
  };

  Offsets sides[2];
  int32_t batch = 0;

  // A block takes a side.
  static constexpr arch::Grid grid(int sides) { return {sides, waves, waves * sizeof(uint32_t)}; }
};

template <class Arch>
struct OrderOffsets {
  using Params = OffsetsParams;
  static constexpr int waves = Params::waves;
  static constexpr int resident_blocks = 1;
  static constexpr bool waits_itself = true;

  REGARD_DEVICE static void run(const Params& params, int64_t block) {
    Arch::let_next_kernel_start();
    Arch::wait_for_earlier_kernels();
    const Params::Offsets& offsets = params.sides[block];
    if (all_are_sound(offsets, params.batch)) {
      for (int64_t n = Arch::thread(); n <= params.batch; n += threads)
        Arch::store(offsets.repaired + n, {static_cast<int32_t>(offsets.given(n)), 1});
    } else if (Arch::thread() == 0) {
      repair(offsets, params.batch);
    }
  }

 private:
  static constexpr int threads = waves * Arch::wave_size;

  REGARD_DEVICE static bool all_are_sound(const Params::Offsets& offsets, int32_t batch) {
    bool bad = false;
    for (int64_t n = Arch::thread(); n <= batch; n += threads) {
      const int64_t previous = n > 0 ? offsets.given(n - 1) : 0;
      bad |= offsets.given(n) < previous || offsets.given(n) > offsets.capacity;
    }
    const auto vote = static_cast<uint32_t>(Arch::any(bad));
    if (Arch::lane() == 0) Arch::store_shared(Arch::wave() * sizeof(uint32_t), vote);
    Arch::barrier();
    return !Arch::any(Arch::template load_shared<uint32_t>(Arch::lane() % waves * sizeof(uint32_t)) != 0);
  }

  // One thread does this, since it runs only on bad input. The first pass finds the offsets that exceed no
  // later one, and the second keeps those of them that are below no earlier one.
  REGARD_DEVICE static void repair(const Params::Offsets& offsets, int32_t batch) {
    int64_t least_later = offsets.capacity;
    for (int64_t n = batch; n >= 0; --n) {
      const int64_t offset = offsets.given(n);
      const bool fits = offset >= 0 && offset <= least_later;
      if (fits) least_later = offset;
      Arch::store(offsets.repaired + n, {static_cast<int32_t>(offset), fits});
    }
    int64_t greatest_earlier = 0;
    int32_t last_sound = 0;
    for (int64_t n = 0; n <= batch; ++n) {
      const auto [offset, fits] = Arch::load(offsets.repaired + n);
      const bool sound = fits != 0 && offset >= greatest_earlier;
      if (sound) last_sound = offset;
      if (offsets.given(n) <= offsets.capacity)
        greatest_earlier = greater(greatest_earlier, offsets.given(n));
      Arch::store(offsets.repaired + n, {sound || n < batch ? last_sound : offsets.capacity, sound});
    }
  }
};

}  // namespace regard::gpu
