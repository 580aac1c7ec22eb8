// Forward and backward for sequences so short that all their keys fit in shared memory. Such calls are bound
// by memory, and by the cost of starting a block. So a block loads a sequence's keys once, streams all the
// queries of a group of heads past them, and can keep a bias in shared memory from one sequence to the next.
//
// params.hpp defines the terms, schedule.cpp divides a call among blocks, and forward.hpp and backward.hpp
// are the kernels. docs/short.md says which calls it takes.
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
