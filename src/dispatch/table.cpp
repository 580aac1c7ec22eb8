#include "dispatch/table.hpp"

#include "backends/cpu/cpu.hpp"
#include "backends/cudnn/cudnn.hpp"
#include "backends/decode/decode.hpp"
#include "backends/hopper/hopper.hpp"
#include "backends/reference/reference.hpp"
#include "backends/short/short.hpp"
#include "backends/tile/tile.hpp"

// The build defines each switch as 0 or 1. A back end that is off is declared, but not there to link.
#define REGARD_BACKEND_IF_0(backend) nullptr
#define REGARD_BACKEND_IF_1(backend) &backend
#define REGARD_PASTE(a, b) a##b
#define REGARD_BACKEND_IF(built, backend) REGARD_PASTE(REGARD_BACKEND_IF_, built)(backend)

namespace regard {

std::span<const NamedBackend> backend_table() {
  static const Implementation cpu[] = {
      {REGARD_DEVICE_CPU, "REGARD_CPU", REGARD_BACKEND_IF(REGARD_WITH_CPU, cpu_backend())}};
  static const Implementation short_keys[] = {
#if REGARD_WITH_EMULATOR
      {REGARD_DEVICE_CPU, "", &short_backend<gpu::emulated_platform>()},
#endif
      {REGARD_DEVICE_CUDA, "REGARD_TILE_CUDA",
       REGARD_BACKEND_IF(REGARD_WITH_CUDA, short_backend<gpu::cuda_platform>())}};
  static const Implementation decode[] = {
#if REGARD_WITH_EMULATOR
      {REGARD_DEVICE_CPU, "", &decode_backend<gpu::emulated_platform>()},
#endif
      {REGARD_DEVICE_CUDA, "REGARD_TILE_CUDA",
       REGARD_BACKEND_IF(REGARD_WITH_CUDA, decode_backend<gpu::cuda_platform>())},
      {REGARD_DEVICE_HIP, "REGARD_TILE_HIP",
       REGARD_BACKEND_IF(REGARD_WITH_TILE_HIP, decode_backend<gpu::hip_platform>())}};
  static const Implementation hopper[] = {
      {REGARD_DEVICE_CUDA, "REGARD_HOPPER", REGARD_BACKEND_IF(REGARD_WITH_HOPPER, hopper_backend())}};
  static const Implementation tile[] = {
#if REGARD_WITH_EMULATOR
      {REGARD_DEVICE_CPU, "", &tile_mma_backend<gpu::emulated_platform>()},
#endif
      {REGARD_DEVICE_CUDA, "REGARD_TILE_CUDA",
       REGARD_BACKEND_IF(REGARD_WITH_TILE_CUDA, tile_mma_backend<gpu::cuda_platform>())},
      {REGARD_DEVICE_HIP, "REGARD_TILE_HIP", REGARD_BACKEND_IF(REGARD_WITH_TILE_HIP, tile_amd_backend())}};
  static const Implementation cudnn[] = {
      {REGARD_DEVICE_CUDA, "REGARD_CUDNN", REGARD_BACKEND_IF(REGARD_WITH_CUDNN, cudnn_backend())}};
  static const Implementation reference[] = {{REGARD_DEVICE_CPU, "", &reference_backend()}};

  static const NamedBackend table[] = {
      {.name = "cpu", .implementations = cpu},
      {.name = "short", .implementations = short_keys},
      {.name = "decode", .implementations = decode},
      {.name = "hopper", .implementations = hopper},
      {.name = "tile", .implementations = tile},
      {.name = "cudnn", .implementations = cudnn, .only_when_named = true},
      {.name = "reference", .implementations = reference, .only_when_named = true},
  };
  return table;
}

}  // namespace regard
