// A block's shared memory, with a race detector. It records who last wrote and read each word, and when. Two
// lanes' accesses race if one is a write and no barrier that covers both lies between them.
#pragma once

#include <cstddef>
#include <vector>

#include "arch/kernel.hpp"

namespace regard::emu {

class SharedMemory {
 public:
  SharedMemory(int bytes, int waves, int wave_size);

  // Fills it with NaN, for a new block.
  void reset();
  void note_barrier();
  void note_wave_barrier(int wave);

  // Each returns what is wrong with the access, or null once it is done. A null `from` writes NaN.
  const char* read(int thread, arch::SharedAddress from, void* to, size_t bytes);
  const char* write(int thread, arch::SharedAddress to, const void* from, size_t bytes);

 private:
  static constexpr int16_t several = -1;

  struct Access {
    uint32_t time = 0;
    int16_t wave = several;
    int16_t thread = several;
  };
  struct History {
    Access write, reads;
  };

  Access access_by(int thread) const;
  bool races(const Access& earlier, const Access& now) const;
  const char* check_range(arch::SharedAddress address, size_t bytes) const;

  std::vector<uint32_t> words_;
  std::vector<History> histories_;
  int wave_bits_;
  uint32_t clock_ = 0;  // ticks at each barrier
  uint32_t barrier_time_ = 0;
  std::vector<uint32_t> wave_barrier_times_;
};

}  // namespace regard::emu
