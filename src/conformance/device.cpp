#include "conformance/device.hpp"

#include <chrono>
#include <cstring>
#include <thread>

#include "base/error.hpp"

namespace regard::conformance {

std::shared_ptr<std::byte> Device::allocate(size_t bytes) {
  return {static_cast<std::byte*>(::operator new(bytes)),
          [](std::byte* memory) { ::operator delete(memory); }};
}

void Device::fill(std::byte* to, std::byte value, size_t bytes) {
  std::memset(to, static_cast<int>(value), bytes);
}

void Device::copy(std::byte* to, const std::byte* from, size_t bytes) {
  if (to != from) std::memcpy(to, from, bytes);
}

double Device::seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Device::poll(double seconds, const std::function<bool()>& is_done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail(REGARD_DEVICE_ERROR, "hangs: no end after ", seconds, " s");
    }
    std::this_thread::yield();
  }
}

std::unique_ptr<Device> open_device(regard_device id) {
#if defined(REGARD_CONFORMANCE_CUDA)
  if (id.type == REGARD_DEVICE_CUDA) return open_cuda_device(id.index);
#endif
  if (id.type == REGARD_DEVICE_HIP) return open_hip_device(id.index);
  return id.type == REGARD_DEVICE_CPU && id.index == 0 ? std::make_unique<Device>(id) : nullptr;
}

}  // namespace regard::conformance
