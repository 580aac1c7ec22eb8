// The linker sends the library's questions about CUDA devices here, so every machine has one H100.
#include <cuda_runtime_api.h>

// In two steps, since CUDA 12 renames functions by macros.
#define REGARD_WRAPPER_NAMED(function) __wrap_##function
#define REGARD_WRAPPER(function) REGARD_WRAPPER_NAMED(function)

extern "C" cudaError_t REGARD_WRAPPER(cudaGetDeviceCount)(int* count) {
  *count = 1;
  return cudaSuccess;
}

extern "C" cudaError_t REGARD_WRAPPER(cudaGetDeviceProperties)(cudaDeviceProp* device, int /*index*/) {
  *device = {.name = "H100"};
  device->major = 9;
  device->multiProcessorCount = 132;
  device->sharedMemPerBlockOptin = 227 * 1024;
  device->l2CacheSize = 50 << 20;
  return cudaSuccess;
}

// This is sm90::driver_takes_tensor_maps, which needs a driver.
extern "C" bool REGARD_WRAPPER(_ZN6regard4sm9024driver_takes_tensor_mapsEi)(int /*device_index*/) {
  return true;
}
