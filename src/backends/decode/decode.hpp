// Forward for a few queries against many keys, on any GPU. docs/serving.md explains it.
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
