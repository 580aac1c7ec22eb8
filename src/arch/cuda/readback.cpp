#include "arch/cuda/readback.hpp"

#include "arch/cuda/runtime.hpp"

namespace regard::cuda {

bool is_capturing(int device_index, void* stream) {
  const DeviceScope scope(device_index);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "ask about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(int device_index, void* stream, const void* source, void* host, size_t bytes) {
  const DeviceScope scope(device_index);
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream)),
        "copy to the host");
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "wait for a copy to the host");
}

}  // namespace regard::cuda
