#include "arch/hip/launcher.hpp"

#include <map>
#include <mutex>

#include "arch/hip/code_objects.hpp"
#include "base/error.hpp"

namespace regard::hip {
namespace {

// One device's kernels. They are loaded at its first launch, and stay until the process ends.
class Module {
 public:
  void* function(const DeviceInfo& device, std::string_view kernel) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = functions_.find(kernel); found != functions_.end()) return found->second;
    if (handle_ == nullptr) load(device.architecture);

    const std::string name(kernel);
    void* function = nullptr;
    check(api().get_function(&function, handle_, name.c_str()), "find the kernel " + name);
    return functions_[name] = function;
  }

 private:
  void load(const std::string& architecture) {
    code_ = code_object_for(architecture)->unpack();
    void* handle = nullptr;
    check(api().load_module(&handle, code_.data()), "load the kernels for " + architecture);
    handle_ = handle;
  }

  std::mutex mutex_;
  std::vector<unsigned char> code_;  // the runtime may go on reading it
  void* handle_ = nullptr;
  std::map<std::string, void*, std::less<>> functions_;
};

Module& module_of(int device_index) {
  static std::vector<Module> modules(devices().size());
  return modules[device_index];
}

}  // namespace

bool Launcher::is_capturing() const {
  int status = 0;
  check(api().get_capture_status(stream_, &status), "ask about graph capture");
  return status != 0;
}

void Launcher::start_compiled(arch::KernelSource /*source*/, const arch::Grid& /*grid*/,
                              const void* /*params*/) {
  fail(REGARD_INTERNAL_ERROR, "no kernel is compiled at run time for an AMD GPU");
}

void Launcher::copy_to_host(const void* source, void* host, size_t bytes) {
  check(api().copy_async(host, source, bytes, CopyKind::to_host, stream_), "copy to the host");
  check(api().wait_for_stream(stream_), "wait for a copy to the host");
}

// It asks each time, since a registration ends with the context that made it. Capture is relaxed so that
// registering is legal while a graph is captured.
void* Launcher::map(void* memory, size_t bytes) {
  void* mapped = nullptr;
  if (api().get_device_pointer(&mapped, memory, 0) == success) return mapped;
  CaptureMode mode = CaptureMode::relaxed;
  api().exchange_capture_mode(&mode);
  api().register_host_memory(memory, bytes, portable_and_mapped);
  api().exchange_capture_mode(&mode);
  api().take_last_error();
  check(api().get_device_pointer(&mapped, memory, 0), "map host memory");
  return mapped;
}

void Launcher::start(std::string_view kernel, const arch::Grid& grid, const void* params,
                     size_t /*params_bytes*/) {
  void* function = module_of(device_index_).function(devices()[device_index_], kernel);
  const int threads = grid.waves * limits().wave_size;
  const int64_t most_blocks = INT32_MAX / threads;  // a dispatch counts its threads in 32 bits
  for (int64_t first_block = 0; first_block < grid.blocks; first_block += most_blocks) {
    const int64_t blocks = lesser(grid.blocks - first_block, most_blocks);
    std::array<void*, 2> arguments = {const_cast<void*>(params), &first_block};
    check(api().launch(function, blocks, 1, 1, threads, 1, 1, grid.shared_bytes, stream_, arguments.data(),
                       nullptr),
          "launch a kernel");
  }
}

}  // namespace regard::hip
