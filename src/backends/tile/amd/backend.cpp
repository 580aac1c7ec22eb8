#include <algorithm>

#include "arch/hip/runtime.hpp"
#include "backends/tile/amd/instances.hpp"
#include "backends/tile/tile.hpp"

namespace regard {
namespace tile {
namespace {

constexpr Instance amd_instances[] = {REGARD_AMD_INSTANCES(REGARD_TILE_INSTANCE)};
static_assert(std::ranges::max(amd_instances, {}, &Instance::shared_bytes).shared_bytes <=
              hip::most_shared_bytes);

}  // namespace
}  // namespace tile

const Backend& tile_amd_backend() {
  static const std::unique_ptr<Backend> backend =
      tile::make_backend(gpu::hip_platform, tile::amd_instances, {});
  return *backend;
}

}  // namespace regard
