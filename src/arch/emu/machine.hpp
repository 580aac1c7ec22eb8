// A GPU emulated on the host, with one fiber for each lane. It is strict, to expose faults that hardware lets
// pass. Shared memory starts as NaN, a copy lands only at its wait, waves run in shuffled order, and blocks
// in reverse. A race, a stray or misaligned access, or a wave operation that some lanes skip ends the launch
// with REGARD_DEVICE_ERROR.
#pragma once

#include <span>
#include <string_view>

#include "arch/emu/product.hpp"
#include "arch/launcher.hpp"

namespace regard::emu {

// Global memory that kernels may touch.
struct Region {
  const std::byte* begin = nullptr;
  const std::byte* end = nullptr;
  bool writable = false;
};

using KernelBody = void (*)(const void* params, int64_t block);

struct Launch {
  std::string_view name;
  KernelBody body = nullptr;
  const void* params = nullptr;
  arch::Grid grid;
  int wave_size = 0;
  std::span<const Region> regions;
};

void run(const Launch& launch);

// What a lane of a running kernel can ask of the machine.
namespace lane {

int thread();
void barrier();
void wave_barrier();
// Returns all the wave's values, by lane. They stay valid until this lane's next wave operation.
const uint32_t* exchange(uint32_t value);
void multiply(const LaneProduct& product, DType type, const Places& sum_places);

void check_global(const void* address, size_t bytes, size_t alignment, bool writing);
void read_shared(arch::SharedAddress from, void* to, size_t bytes);
void write_shared(arch::SharedAddress to, const void* from, size_t bytes);

// A null `from` copies zeros.
void copy_async(arch::SharedAddress to, const void* from);
void commit_copies();
void wait_for_copies(int latest_groups);

}  // namespace lane
}  // namespace regard::emu
