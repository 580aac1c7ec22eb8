// The host's view of CUDA. With no driver or no GPU, there are simply no devices.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

namespace regard::cuda {

struct DeviceInfo {
  std::string name;
  int architecture = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // the most that a kernel can opt in to
  int l2_bytes = 0;
};

// The devices, by index. The driver is asked only once.
const std::vector<DeviceInfo>& devices();

// Why `devices()` has no such index.
std::string why_no_device(int index);

// Throws REGARD_DEVICE_ERROR, naming the action, unless `result` is success.
void check(cudaError_t result, const char* action);

// While this lives, the thread may make calls that graph capture normally forbids, such as loading a kernel.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// The driver's CUDA version, numbered as CUDART_VERSION is: 13000 for 13.0.
int driver_version();

// One of the driver's functions, as of CUDA 12.0. Taken through the runtime, so that the library loads where
// there is no driver.
void* driver_function(const char* name);
#define REGARD_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&(name))>(::regard::cuda::driver_function(#name))

}  // namespace regard::cuda
