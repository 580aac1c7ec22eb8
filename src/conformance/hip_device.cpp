#include <dlfcn.h>

#include <chrono>
#include <thread>

#include "arch/hip/runtime.hpp"
#include "base/error.hpp"
#include "conformance/device.hpp"

namespace regard::conformance {
namespace {

constexpr hip::Error not_ready = 600;
constexpr unsigned non_blocking = 1;
constexpr int capture_this_thread = 1;

// The arguments must have exactly the types that HIP's function takes.
template <class... Arguments>
hip::Error try_hip(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<hip::Error (*)(Arguments...)>(dlsym(hip::api().library, name));
  if (function == nullptr) fail(REGARD_DEVICE_ERROR, "the HIP runtime lacks ", name);
  return function(arguments...);
}

template <class... Arguments>
void call_hip(const char* name, Arguments... arguments) {
  hip::check(try_hip(name, arguments...), sentence("run ", name));
}

// For the functions that give a handle through their first argument.
template <class... Arguments>
std::shared_ptr<void> make_handle(const char* create, const char* destroy, Arguments... arguments) {
  void* handle = nullptr;
  call_hip(create, &handle, arguments...);
  return {handle, [destroy](void* used) { try_hip(destroy, used); }};
}

class HipDevice final : public Device {
 public:
  explicit HipDevice(int index) : Device({REGARD_DEVICE_HIP, index}) {
    const hip::DeviceScope scope(index);
    stream_ = make_handle("hipStreamCreateWithFlags", "hipStreamDestroy", non_blocking);
  }

  void* stream() const override { return stream_.get(); }

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const hip::DeviceScope scope(id().index);
    return std::static_pointer_cast<std::byte>(make_handle("hipMalloc", "hipFree", bytes));
  }

  void fill(std::byte* to, std::byte value, size_t bytes) override {
    const hip::DeviceScope scope(id().index);
    hip::check(hip::api().fill_async(to, static_cast<int>(value), bytes, stream()), "fill memory");
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const hip::DeviceScope scope(id().index);
    hip::check(hip::api().copy_async(to, from, bytes, hip::CopyKind::by_address, stream()), "copy memory");
    hip::check(hip::api().wait_for_stream(stream()), "wait for a copy");
  }

  void wait(double seconds) override {
    hip::Error state = hip::success;
    poll(seconds, [&] { return (state = try_hip("hipStreamQuery", stream())) != not_ready; });
    hip::check(state, "run the stream's work");
  }

  void hold_up() override {
    void (*sleep)(void*, hip::Error, void*) = [](void*, hip::Error, void*) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    };
    call_hip("hipStreamAddCallback", stream(), sleep, nullptr, 0U);
  }

  Work record(const Work& work) override {
    const hip::DeviceScope scope(id().index);
    call_hip("hipStreamBeginCapture", stream(), capture_this_thread);
    try {
      work();
    } catch (...) {
      end_capture();
      throw;
    }
    const auto replay = make_handle("hipGraphInstantiate", "hipGraphExecDestroy", end_capture().get(),
                                    nullptr, nullptr, size_t{0});
    return [this, replay] { call_hip("hipGraphLaunch", replay.get(), stream()); };
  }

  double seconds_for(const Work& work) override {
    const hip::DeviceScope scope(id().index);
    const auto start = make_handle("hipEventCreate", "hipEventDestroy");
    const auto end = make_handle("hipEventCreate", "hipEventDestroy");
    call_hip("hipEventRecord", start.get(), stream());
    work();
    call_hip("hipEventRecord", end.get(), stream());
    call_hip("hipEventSynchronize", end.get());
    float milliseconds = 0;
    call_hip("hipEventElapsedTime", &milliseconds, start.get(), end.get());
    return milliseconds / 1e3;
  }

 private:
  // Null where the capture went wrong.
  std::shared_ptr<void> end_capture() const {
    void* graph = nullptr;
    if (try_hip("hipStreamEndCapture", stream(), &graph) != hip::success) return nullptr;
    return {graph, [](void* used) { try_hip("hipGraphDestroy", used); }};
  }

  std::shared_ptr<void> stream_;
};

}  // namespace

std::unique_ptr<Device> open_hip_device(int index) {
  return index < std::ssize(hip::devices()) ? std::make_unique<HipDevice>(index) : nullptr;
}

}  // namespace regard::conformance
