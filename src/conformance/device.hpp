// Where a call's tensors lie: memory, and one stream of work. Each thread opens its own.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "regard/regard.h"

namespace regard::conformance {

using Work = std::function<void()>;

// This base class is the host. Each kind of GPU overrides it.
class Device {
 public:
  explicit Device(regard_device id) : id_(id) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  regard_device id() const { return id_; }
  bool is_host() const { return id_.type == REGARD_DEVICE_CPU; }
  virtual void* stream() const { return nullptr; }

  virtual std::shared_ptr<std::byte> allocate(size_t bytes);
  virtual void fill(std::byte* to, std::byte value, size_t bytes);
  // Copies to or from the host, and returns when the copy is done.
  virtual void copy(std::byte* to, const std::byte* from, size_t bytes);

  // Throws if the stream's work fails or takes longer than this.
  virtual void wait(double /*seconds*/) {}
  // Keeps the stream busy for a moment.
  virtual void hold_up() {}
  // Captures work without doing it. The result does it, each time it is called.
  virtual Work record(const Work& work) { return work; }
  virtual double seconds_for(const Work& work);

 protected:
  // Returns once `is_done` is true, and throws if that takes longer than `seconds`.
  static void poll(double seconds, const std::function<bool()>& is_done);

 private:
  regard_device id_;
};

// Null if this machine or this build has no such device.
std::unique_ptr<Device> open_device(regard_device id);
std::unique_ptr<Device> open_cuda_device(int index);
std::unique_ptr<Device> open_hip_device(int index);

}  // namespace regard::conformance
