// As the X of a list in instances.hpp, REGARD_TILE_KERNEL compiles that list's kernels.
#pragma once

#include "arch/entry.hpp"
#include "backends/tile/backward.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/forward.hpp"
#include "backends/tile/instances.hpp"
#include "backends/tile/second.hpp"
#include "backends/tile/tangent.hpp"

namespace regard::tile {

template <Config config>
using WorkFor = std::conditional_t<
    config.does(Job::dbias), BiasGradient<arch::Target, config>,
    std::conditional_t<config.does(Job::out),
                       std::conditional_t<config.has_tangents(), Tangent<arch::Target, config>,
                                          Forward<arch::Target, config>>,
                       std::conditional_t<config.has_tangents(), Second<arch::Target, config>,
                                          Backward<arch::Target, config>>>>;

template <Config config>
using KernelFor = BlockKernel<WorkFor<config>, config>;

}  // namespace regard::tile

// nvcc cannot spell a Config in a kernel's signature, so `Params` is named afresh.
#define REGARD_TILE_NAMED_KERNEL(name, ...)       \
  struct name##_kernel : KernelFor<__VA_ARGS__> { \
    using Params = tile::Params;                  \
  };                                              \
  REGARD_KERNEL(name, name##_kernel);
#define REGARD_TILE_EXPANDED_KERNEL(...) REGARD_TILE_NAMED_KERNEL(__VA_ARGS__)
#define REGARD_TILE_KERNEL(...) \
  REGARD_TILE_EXPANDED_KERNEL(REGARD_TILE_NAME(__VA_ARGS__), REGARD_TILE_CONFIG(__VA_ARGS__))
