#include "arch/hip/api.hpp"

#include <dlfcn.h>
#include <link.h>

#include <string_view>

#include "base/error.hpp"

namespace regard::hip {
namespace {

// The path of a runtime that the process already has, or nothing.
std::string loaded_runtime() {
  std::string path;
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* found) {
    const std::string_view name = library->dlpi_name;
    if (!name.substr(name.rfind('/') + 1).starts_with("libamdhip64")) return 0;
    *static_cast<std::string*>(found) = name;
    return 1;
  };
  dl_iterate_phdr(visit, &path);
  return path;
}

// PyTorch brings a runtime of its own, and its streams mean nothing to any other.
void* open_runtime() {
  if (const std::string path = loaded_runtime(); !path.empty()) return dlopen(path.c_str(), RTLD_LAZY);
  for (const char* name : {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6",
                           "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so.5"}) {
    if (void* library = dlopen(name, RTLD_LAZY)) return library;
  }
  return nullptr;
}

Api bind_api() {
  void* library = open_runtime();
  if (library == nullptr) return {.why_absent = "no HIP runtime (libamdhip64.so) is installed"};

  Api api{.library = library};
  const auto bind = [&]<class Function>(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    if (function == nullptr) api.why_absent = sentence("the HIP runtime is too old: it lacks ", symbol);
  };
  bind(api.error_string, "hipGetErrorString");
  bind(api.take_last_error, "hipGetLastError");
  bind(api.count_devices, "hipGetDeviceCount");
  bind(api.get_properties, "hipGetDeviceProperties");
  bind(api.get_device, "hipGetDevice");
  bind(api.set_device, "hipSetDevice");
  bind(api.load_module, "hipModuleLoadData");
  bind(api.get_function, "hipModuleGetFunction");
  bind(api.launch, "hipModuleLaunchKernel");
  bind(api.fill_async, "hipMemsetAsync");
  bind(api.copy_async, "hipMemcpyAsync");
  bind(api.wait_for_stream, "hipStreamSynchronize");
  bind(api.get_capture_status, "hipStreamIsCapturing");
  bind(api.exchange_capture_mode, "hipThreadExchangeStreamCaptureMode");
  bind(api.register_host_memory, "hipHostRegister");
  bind(api.get_device_pointer, "hipHostGetDevicePointer");
  return api;
}

}  // namespace

const Api& api() {
  static const Api once = bind_api();
  return once;
}

}  // namespace regard::hip
