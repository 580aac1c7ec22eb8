#include "dispatch/table.hpp"

#include "backends/reference/reference.hpp"

#if REGARD_WITH_CUDA
#include "arch/cuda/readback.hpp"
#endif
#if REGARD_WITH_TILE_HIP
#include "arch/hip/runtime.hpp"
#endif
#if REGARD_WITH_CPU
#include "backends/cpu/cpu.hpp"
#endif
#if REGARD_WITH_CUDNN
#include "backends/cudnn/cudnn.hpp"
#endif
#if REGARD_WITH_HOPPER
#include "backends/hopper/hopper.hpp"
#endif
#if REGARD_WITH_TILE_CUDA || REGARD_WITH_TILE_HIP || REGARD_WITH_TILE_EMULATED
#include "backends/tile/tile.hpp"
#endif

// The build defines each switch as 0 or 1. A back end that is off is not even declared.
#define REGARD_BACKEND_IF_0(function) nullptr
#define REGARD_BACKEND_IF_1(function) &function()
#define REGARD_PASTE(a, b) a##b
#define REGARD_BACKEND_IF(built, function) REGARD_PASTE(REGARD_BACKEND_IF_, built)(function)

namespace regard {

std::span<const NamedBackend> backend_table() {
  static const Implementation cpu[] = {
      {REGARD_DEVICE_CPU, "REGARD_CPU", REGARD_BACKEND_IF(REGARD_WITH_CPU, cpu_backend)}};
  static const Implementation hopper[] = {
      {REGARD_DEVICE_CUDA, "REGARD_HOPPER", REGARD_BACKEND_IF(REGARD_WITH_HOPPER, hopper_backend)}};
  static const Implementation tile[] = {
#if REGARD_WITH_TILE_EMULATED
      {REGARD_DEVICE_CPU, "", &tile_emulated_backend()},
#endif
      {REGARD_DEVICE_CUDA, "REGARD_TILE_CUDA", REGARD_BACKEND_IF(REGARD_WITH_TILE_CUDA, tile_cuda_backend)},
      {REGARD_DEVICE_HIP, "REGARD_TILE_HIP", REGARD_BACKEND_IF(REGARD_WITH_TILE_HIP, tile_hip_backend)}};
  static const Implementation cudnn[] = {
      {REGARD_DEVICE_CUDA, "REGARD_CUDNN", REGARD_BACKEND_IF(REGARD_WITH_CUDNN, cudnn_backend)}};
  static const Implementation reference[] = {{REGARD_DEVICE_CPU, "", &reference_backend()}};

  static const NamedBackend table[] = {
      {.name = "cpu", .implementations = cpu},
      {.name = "hopper", .implementations = hopper},
      {.name = "tile", .implementations = tile},
      {.name = "cudnn", .implementations = cudnn, .only_when_named = true},
      {.name = "reference", .implementations = reference, .only_when_named = true},
  };
  return table;
}

Readback readback_for(regard_device_type type) {
#if REGARD_WITH_CUDA
  if (type == REGARD_DEVICE_CUDA) return {cuda::is_capturing, cuda::copy_to_host};
#endif
#if REGARD_WITH_TILE_HIP
  if (type == REGARD_DEVICE_HIP) return {hip::is_capturing, hip::copy_to_host};
#endif
  fail(REGARD_INTERNAL_ERROR, "this build cannot read the memory of device type ", type);
}

}  // namespace regard
