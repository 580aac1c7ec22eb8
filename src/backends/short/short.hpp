// Forward and backward for sequences whose keys fit in shared memory. docs/short.md explains it.
#pragma once

#include "backends/gpu/platform.hpp"

namespace regard {

std::unique_ptr<Backend> make_short_backend(const gpu::Platform& platform);

template <const gpu::Platform& Platform>
const Backend& short_backend() {
  static const std::unique_ptr<Backend> backend = make_short_backend(Platform);
  return *backend;
}

}  // namespace regard
