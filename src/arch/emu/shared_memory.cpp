#include "arch/emu/shared_memory.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace regard::emu {
namespace {

constexpr size_t word_bytes = sizeof(uint32_t);
constexpr uint32_t nan_in_every_type = 0xFFFFFFFFU;

}  // namespace

SharedMemory::SharedMemory(int bytes, int waves, int wave_size)
    : words_(bytes / word_bytes),
      histories_(words_.size()),
      wave_bits_(std::countr_zero(static_cast<unsigned>(wave_size))),
      wave_barrier_times_(waves) {}

void SharedMemory::reset() {
  std::ranges::fill(words_, nan_in_every_type);
  note_barrier();
}

void SharedMemory::note_barrier() { barrier_time_ = ++clock_; }

void SharedMemory::note_wave_barrier(int wave) { wave_barrier_times_[wave] = ++clock_; }

SharedMemory::Access SharedMemory::access_by(int thread) const {
  return {clock_, static_cast<int16_t>(thread >> wave_bits_), static_cast<int16_t>(thread)};
}

bool SharedMemory::races(const Access& earlier, const Access& now) const {
  if (earlier.time < barrier_time_ || earlier.thread == now.thread) return false;
  return earlier.wave != now.wave || earlier.time >= wave_barrier_times_[now.wave];
}

const char* SharedMemory::check_range(arch::SharedAddress address, size_t bytes) const {
  if (address + bytes > words_.size() * word_bytes) return "a stray access outside shared memory";
  return (address & (bytes - 1)) != 0 ? "a misaligned access to shared memory" : nullptr;
}

const char* SharedMemory::read(int thread, arch::SharedAddress from, void* to, size_t bytes) {
  if (const char* problem = check_range(from, bytes)) return problem;
  const Access now = access_by(thread);
  for (size_t word = from / word_bytes; word < (from + bytes) / word_bytes; ++word) {
    History& history = histories_[word];
    if (races(history.write, now)) return "a missing barrier: it reads what another lane wrote";
    Access readers = now;
    if (races(history.reads, now)) {
      readers.thread = several;
      if (history.reads.wave != now.wave) readers.wave = several;
    }
    history.reads = readers;
  }
  std::memcpy(to, &words_[from / word_bytes], bytes);
  return nullptr;
}

const char* SharedMemory::write(int thread, arch::SharedAddress to, const void* from, size_t bytes) {
  if (const char* problem = check_range(to, bytes)) return problem;
  const Access now = access_by(thread);
  for (size_t word = to / word_bytes; word < (to + bytes) / word_bytes; ++word) {
    History& history = histories_[word];
    if (races(history.write, now)) return "a missing barrier: it overwrites what another lane wrote";
    if (races(history.reads, now)) return "a missing barrier: it overwrites what another lane read";
    history.write = now;
    words_[word] = nan_in_every_type;
  }
  if (from != nullptr) std::memcpy(&words_[to / word_bytes], from, bytes);
  return nullptr;
}

}  // namespace regard::emu
