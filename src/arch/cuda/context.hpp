// Selects CUDA contexts through the driver API. The runtime's cudaSetDevice would replace a caller's own
// context with the primary one, and restoring the device with it could start a context on a GPU that the
// thread never used.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace regard::cuda {

// Makes a device current for a scope, and then leaves the thread as it was. It uses the stream's context, or
// for a default stream the thread's current one. If that is not on the device, it uses the device's primary
// context.
class DeviceScope {
 public:
  // A primary context is `kept` after the scope, for the work queued in it. A `borrowed` one is released.
  enum class Primary : uint8_t { kept, borrowed };

  explicit DeviceScope(int index, void* stream = nullptr, Primary primary = Primary::kept);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  int device() const { return index_; }
  // The current context's id, which is never 0 and is never reused within the process.
  uint64_t context_id() const;

 private:
  void enter(void* context);

  int index_;
  void* previous_ = nullptr;
  void* current_ = nullptr;
  bool borrowed_ = false;
};

// Runs an action once in each context. It must be safe to repeat, after a race or a change of context.
class OncePerContext {
 public:
  template <class Action>
  void operator()(const DeviceScope& scope, Action action) {
    std::atomic<uint64_t>& latest = latest_by_device_[scope.device() % latest_by_device_.size()];
    const uint64_t id = scope.context_id();
    if (latest == id) return;
    action();
    latest = id;
  }

 private:
  std::array<std::atomic<uint64_t>, 16> latest_by_device_{};
};

}  // namespace regard::cuda
