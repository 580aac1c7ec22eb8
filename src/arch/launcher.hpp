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
};

struct Grid {
  int64_t blocks = 0;  // any number, 0 included
  int waves = 0;       // as the kernel declares, or fewer if it is told how many
  int shared_bytes = 0;
};

// Defines one kernel, which takes its parameters and perhaps the number of its first block.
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

  // Only where the platform `can_compile`. The first launch of a source waits for the compiler.
  template <class Params>
  void launch(KernelSource source, const Grid& grid, const Params& params) {
    static_assert(std::is_trivially_copyable_v<Params>);
    if (grid.blocks > 0) start_compiled(source, grid, &params);
  }

  // Where kernels can write this memory of the host's, which must never be freed.
  template <class T>
  T* map_host_memory(T* memory) {
    return static_cast<T*>(map(memory, sizeof(T)));
  }

  // Counted only where a kernel may start before the one before it has ended.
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

// Starts nothing. With an empty `Workspace`, it lets the code that runs a call also measure it.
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
