// A stand-in for HIP's runtime, whose GPUs are emulated. It is compiled against HIP's own header, loads the
// real code objects, checks each launch against them, and then runs that kernel's source on the emulator.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace regard::stand_in {

// Its devices. The host treats RDNA4 as it does RDNA3, so one gfx1100 computes with RDNA4's layout, which
// saves compiling for a third architecture.
enum : int { gfx942, gfx1100, gfx1100_as_rdna4, gfx1030, device_count };

struct Launch {
  std::string kernel;
  int device = 0;
  void* stream = nullptr;
  int64_t first_block = 0;
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

// What this thread has done since it last asked.
std::vector<Launch> take_launches();
std::vector<std::string> take_calls();

// This thread's next call of the HIP function with that name fails.
void fail_next(const std::string& function);

int modules_loaded(int device);

}  // namespace regard::stand_in
#pragma GCC visibility pop
