#pragma once

#include "arch/cuda/runtime.hpp"
#include "base/portable.hpp"

namespace regard::sm90 {

// Launches kernels so that each may set itself up while the one before is ending. So every kernel must
// call `await_earlier_kernels` before it touches global memory.
class Stream {
 public:
  // Launches nothing, which lets the code that runs a call also measure its workspace.
  Stream() = default;
  explicit Stream(void* stream) : stream_(static_cast<cudaStream_t>(stream)), live_(true) {}

  bool live() const { return live_; }

  template <class Params>
  void launch(void (*kernel)(Params), int64_t blocks, int threads, const Params& params,
              size_t shared_bytes = 0) const {
    if (!live_ || blocks == 0) return;
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        dim3(static_cast<unsigned>(blocks)), dim3(threads), shared_bytes, stream_, &overlap, 1};
    void* argument = const_cast<Params*>(&params);
    cuda::check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), &argument),
                "launch a kernel");
  }

 private:
  cudaStream_t stream_ = nullptr;
  bool live_ = false;
};

}  // namespace regard::sm90
