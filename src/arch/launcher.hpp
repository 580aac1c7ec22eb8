// How host code starts kernels, the same for every kind of device.
#pragma once

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "base/portable.hpp"

namespace regard::arch {

struct DeviceLimits {
  int wave_size = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most that one block can have
  int l2_bytes = 0;

  // How many blocks fit in a multiprocessor's shared memory, if each asks for `bytes`.
  constexpr int blocks_that_fit(int64_t bytes) const {
    constexpr int64_t reserved = 1024;  // by the system, for each block
    return static_cast<int>((shared_bytes + reserved) / (bytes + reserved));
  }
};

struct Grid {
  int64_t blocks = 0;  // any number, 0 included
  int waves = 0;       // in a block: the kernel's `waves`, or fewer if its parameters give the number
  int shared_bytes = 0;
};

// Source text to compile at run time. It defines one kernel, whose arguments are its parameters and,
// optionally, the number of its first block.
struct KernelSource {
  std::string_view text;
};

// Queues work on one stream of one device.
class Launcher {
 public:
  explicit Launcher(const DeviceLimits& limits) : limits_(limits) {}
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  virtual ~Launcher() = default;

  const DeviceLimits& limits() const { return limits_; }

  // `kernel` is a name given to REGARD_KERNEL.
  template <class Params>
  void launch(std::string_view kernel, const Grid& grid, const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params>);
    if (grid.blocks > 0) start(kernel, grid, &params, sizeof(Params));
  }

  // Needs `gpu::Platform::can_compile`. The first launch of each source waits for the compiler.
  template <class Params>
  void launch(KernelSource source, const Grid& grid, const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params>);
    if (grid.blocks > 0) start_compiled(source, grid, &params);
  }

  // Returns the address at which kernels can write this host memory. The memory must never be freed.
  template <class T>
  T* map_host_memory(T* memory) {
    return static_cast<T*>(map(memory, sizeof(T)));
  }

  // How many kernels this launcher has queued. It stays 0 on devices where launches never overlap.
  virtual int64_t kernels_started() const { return 0; }

  virtual bool is_capturing() const = 0;
  // Waits for the stream, so it is only for checks that a user asks for.
  virtual void copy_to_host(const void* source, void* host, size_t bytes) = 0;

 private:
  virtual void* map(void* memory, size_t bytes) = 0;
  virtual void start(std::string_view kernel, const Grid& grid, const void* params, size_t params_bytes) = 0;
  virtual void start_compiled(KernelSource source, const Grid& grid, const void* params) = 0;

  DeviceLimits limits_;
};

// A launcher that starts nothing. Running a call's launch code on it, with an empty `Workspace`, measures the
// workspace that the call needs.
class DryRun final : public Launcher {
 public:
  using Launcher::Launcher;

  bool is_capturing() const override { return true; }
  void copy_to_host(const void* /*source*/, void* /*host*/, size_t /*bytes*/) override {}

 private:
  void* map(void* /*memory*/, size_t /*bytes*/) override { return nullptr; }
  void start(std::string_view /*kernel*/, const Grid& /*grid*/, const void* /*params*/,
             size_t /*params_bytes*/) override {}
  void start_compiled(KernelSource /*source*/, const Grid& /*grid*/, const void* /*params*/) override {}
};

}  // namespace regard::arch
