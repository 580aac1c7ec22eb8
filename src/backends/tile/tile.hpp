// Every option, on any GPU with a matrix unit. docs/tile.md describes it.
#pragma once

#include <span>

#include "backends/gpu/platform.hpp"

namespace regard {
namespace tile {

struct Instance;

// With the kernels of instances.hpp, which are for NVIDIA GPUs and their emulation.
std::unique_ptr<Backend> make_mma_backend(const gpu::Platform& platform);
std::unique_ptr<Backend> make_backend(const gpu::Platform& platform, std::span<const Instance> instances,
                                      std::vector<std::string> variants);

}  // namespace tile

template <const gpu::Platform& Platform>
const Backend& tile_mma_backend() {
  static const std::unique_ptr<Backend> backend = tile::make_mma_backend(Platform);
  return *backend;
}

const Backend& tile_amd_backend();

}  // namespace regard
