#include <chrono>
#include <thread>

#include "arch/cuda/context.hpp"
#include "arch/cuda/runtime.hpp"
#include "conformance/device.hpp"

namespace regard::conformance {
namespace {

using cuda::check;

// The device is current only inside these functions, so the library has to select it for itself.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : Device({REGARD_DEVICE_CUDA, index}) {
    const cuda::DeviceScope scope(index);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
    cudaMemPool_t pool = nullptr;
    uint64_t keep = uint64_t{1} << 30;
    check(cudaDeviceGetDefaultMemPool(&pool, index), "find the memory pool");
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "size the memory pool");
  }
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;
  ~CudaDevice() override { cudaStreamDestroy(stream_); }

  void* stream() const override { return stream_; }

  std::shared_ptr<std::byte> allocate(size_t bytes) override {
    const cuda::DeviceScope scope(id().index);
    void* memory = nullptr;
    check(cudaMallocAsync(&memory, bytes, stream_), "allocate memory");
    return {static_cast<std::byte*>(memory), [this](std::byte* used) { cudaFreeAsync(used, stream_); }};
  }

  void fill(std::byte* to, std::byte value, size_t bytes) override {
    const cuda::DeviceScope scope(id().index);
    check(cudaMemsetAsync(to, static_cast<int>(value), bytes, stream_), "fill memory");
  }

  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    const cuda::DeviceScope scope(id().index);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy memory");
    check(cudaStreamSynchronize(stream_), "copy memory");
  }

  void wait(double seconds) override {
    cudaError_t state = cudaSuccess;
    poll(seconds, [&] { return (state = cudaStreamQuery(stream_)) != cudaErrorNotReady; });
    check(state, "run");
  }

  void hold_up() override {
    const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
    check(cudaLaunchHostFunc(stream_, sleep, nullptr), "hold up the stream");
  }

  Work record(const Work& work) override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "begin a capture");
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph), "end a capture");
    cudaGraphExec_t executable = nullptr;
    const cudaError_t made = cudaGraphInstantiate(&executable, graph, 0);
    cudaGraphDestroy(graph);
    check(made, "instantiate a graph");
    return [this, owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owned.get(), stream_), "launch a graph");
    };
  }

  double seconds_for(const Work& work) override {
    const cuda::DeviceScope scope(id().index);
    const auto start = mark();
    work();
    const auto end = mark();
    float milliseconds = 0;
    check(cudaEventSynchronize(end.get()), "run");
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time the work");
    return milliseconds / 1e3;
  }

 private:
  std::shared_ptr<CUevent_st> mark() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "create an event");
    std::shared_ptr<CUevent_st> owned(event, cudaEventDestroy);
    check(cudaEventRecord(event, stream_), "record an event");
    return owned;
  }

  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(int index) {
  return index < std::ssize(cuda::devices()) ? std::make_unique<CudaDevice>(index) : nullptr;
}

}  // namespace regard::conformance
