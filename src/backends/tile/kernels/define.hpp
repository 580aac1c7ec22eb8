// As the X of a list in instances.hpp, REGARD_TILE_KERNEL compiles that list's kernels.
#pragma once

#include "arch/entry.hpp"
#include "backends/tile/backward.hpp"
#include "backends/tile/bias_gradient.hpp"
#include "backends/tile/forward.hpp"
#include "backends/tile/instances.hpp"
#include "backends/tile/second.hpp"
#include "backends/tile/tangent.hpp"
#include "backends/tile/wide_backward.hpp"

namespace regard::tile {

// `Arch` is part of every name here, since the emulator links kernels for several into one library.
template <Config config, class Arch = arch::Target>
REGARD_DEVICE void do_job(const Params& params, int64_t block) {
  if constexpr (config.does(Job::dbias)) {
    BiasGradient<Arch, config>(params, block).run();
  } else if constexpr (config.job == Job::out) {
    Forward<Arch, config>(params, block).run();
  } else if constexpr (config.job == Job::tout) {
    Tangent<Arch, config>(params, block).run();
  } else if constexpr (config.has_tangents()) {
    Second<Arch, config>(params, block).run();
  } else if constexpr (config.is_wide()) {
    WideBackward<Arch, config>(params, block).run();
  } else {
    Backward<Arch, config>(params, block).run();
  }
}

template <Config config, class Arch = arch::Target>
struct KernelFor {
  using Params = tile::Params;
  static constexpr int waves = config.waves;
  static constexpr int resident_blocks = config.resident_blocks;

  REGARD_DEVICE static void run(const Params& params, int64_t block) { do_job<config, Arch>(params, block); }
};

}  // namespace regard::tile

// nvcc cannot have a `Config` value in a kernel's signature, so each kernel gets a struct that declares
// `Params` again.
#define REGARD_TILE_NAMED_KERNEL(name, ...)             \
  template <class Arch>                                 \
  struct name##_kernel : KernelFor<__VA_ARGS__, Arch> { \
    using Params = tile::Params;                        \
  };                                                    \
  REGARD_KERNEL(name, name##_kernel<arch::Target>);
#define REGARD_TILE_EXPANDED_KERNEL(...) REGARD_TILE_NAMED_KERNEL(__VA_ARGS__)
#define REGARD_TILE_KERNEL(...) \
  REGARD_TILE_EXPANDED_KERNEL(REGARD_TILE_NAME(__VA_ARGS__), REGARD_TILE_CONFIG(__VA_ARGS__))
