// CUDA's contexts. The runtime's cudaSetDevice would replace the caller's own context with the primary one,
// and going back by it would start a context on a GPU that the thread never used.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace regard::cuda {

// Makes a device current for a scope, and then leaves the thread as it was. It takes the stream's context, or
// for a default stream the thread's, if that is on the device; and otherwise the device's primary context.
class DeviceScope {
 public:
  // A primary context that this has to start stays, for the work that is queued, unless it is only
  // `borrowed`.
  enum class Primary : uint8_t { kept, borrowed };

  explicit DeviceScope(int index, void* stream = nullptr, Primary primary = Primary::kept);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  int device() const { return index_; }
  // Never 0, and never used for another context of the process.
  uint64_t context_id() const;

 private:
  void enter(void* context);

  int index_;
  void* previous_ = nullptr;
  void* current_ = nullptr;
  bool borrowed_ = false;
};

// For what must be done in each context, and does no harm if it is done again.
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
