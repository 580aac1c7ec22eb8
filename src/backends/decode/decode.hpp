// Forward for a few queries against many keys, on any GPU. It is split-KV attention, as in Flash-Decoding,
// with the keys balanced over the blocks as in stream-K. docs/serving.md says which calls it takes.
//
// To read the kernels, follow a call:
//   plan.cpp              the host chooses the grid, and whether keys may be split
//   schedule.hpp          each block works out its queries and keys from the lengths on the device
//   attend_kernel.hpp     it streams those keys through shared memory, under an online softmax
//   gpu/merge_kernel.hpp  a later kernel merges the results of each sequence that was split
#pragma once

#include "backends/gpu/platform.hpp"

namespace regard {

std::unique_ptr<Backend> make_decode_backend(const gpu::Platform& platform);

template <const gpu::Platform& Platform>
const Backend& decode_backend() {
  static const std::unique_ptr<Backend> backend = make_decode_backend(Platform);
  return *backend;
}

}  // namespace regard
