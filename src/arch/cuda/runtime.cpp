#include "arch/cuda/runtime.hpp"

#include "base/error.hpp"

namespace regard::cuda {
namespace {

struct Survey {
  std::vector<DeviceInfo> devices;
  cudaError_t error = cudaSuccess;
};

Survey take_survey() {
  Survey survey;
  int count = 0;
  survey.error = cudaGetDeviceCount(&count);
  for (int index = 0; index < count && survey.error == cudaSuccess; ++index) {
    cudaDeviceProp device{};
    survey.error = cudaGetDeviceProperties(&device, index);
    if (survey.error != cudaSuccess) break;
    survey.devices.push_back({
        .name = device.name,
        .architecture = 10 * device.major + device.minor,
        .multiprocessors = device.multiProcessorCount,
        .shared_bytes_per_block = static_cast<int>(device.sharedMemPerBlockOptin),
        .l2_bytes = device.l2CacheSize,
    });
  }
  return survey;
}

const Survey& survey() {
  static const Survey once = take_survey();
  return once;
}

}  // namespace

const std::vector<DeviceInfo>& devices() { return survey().devices; }

std::string why_no_device(int index) {
  if (survey().error == cudaErrorInsufficientDriver) {
    return sentence("no NVIDIA driver for CUDA ", CUDART_VERSION / 1000, " or later is installed");
  }
  if (survey().error != cudaSuccess) return sentence("CUDA reports: ", cudaGetErrorString(survey().error));
  return sentence("there is no CUDA device ", index, "; this machine has ", devices().size());
}

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail(REGARD_DEVICE_ERROR, "CUDA failed to ", action, ": ", cudaGetErrorString(result));
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "tell the driver's version");
  return version;
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "find a function of the driver");
  return function;
}

}  // namespace regard::cuda
