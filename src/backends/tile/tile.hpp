// Attention with every option, on any GPU with a matrix unit. The kernels follow FlashAttention-2: a block
// keeps some tokens of one side, streams the other side through shared memory, and never stores the scores.
// docs/tile.md describes the back end.
//
// To read it, follow a call:
//   selection.cpp, passes.cpp  the host picks kernels from instances.hpp, and launches them
//   config.hpp                 a kernel's shape, and the terms that the other files use
//   strip.hpp, block.hpp       which tiles a block visits, and how it fetches and multiplies them
//   forward.hpp, backward.hpp  the main loops; scores.hpp applies the options
//   tangent.hpp, second.hpp    forward mode and second derivatives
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
