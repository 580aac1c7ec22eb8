#include <numeric>

#include "arch/cuda/sm90/launch.hpp"
#include "arch/entry.hpp"
#include "backends/decode/latent/kernel.cuh"
#include "backends/decode/latent/launch.hpp"

namespace regard::decode::latent {
namespace {

// How many keys one TMA copy brings: it must lie within one page and one tile. Returns 0 if TMA cannot bring
// the keys or would be slow, and the kernel then uses cp.async.
int32_t keys_per_copy(const Problem& problem) {
  constexpr int32_t least = 16;
  const int32_t keys = std::gcd(problem.paging.page_size, tile_keys);
  // Under a window, tiles may start at any key, and so out of line with the pages.
  const bool tiles_cross_pages = problem.paging.given() && problem.band.left < Band::open;
  return sm90::is_mappable(problem.k) && problem.keys.max_length > 0 && !tiles_cross_pages && keys >= least
             ? keys
             : 0;
}

}  // namespace

REGARD_KERNEL(decode_float16_latent, Attend<Float16>);
REGARD_KERNEL(decode_bfloat16_latent, Attend<BFloat16>);

void launch(arch::Launcher& launcher, std::string_view kernel, const arch::Grid& grid, const Params& params) {
  const Problem& problem = params.problem;
  const int32_t keys = sm90::is_live(launcher) ? keys_per_copy(problem) : 0;
  launcher.launch(
      kernel, grid,
      MappedParams{keys > 0 ? sm90::make_tensor_map(problem.k, problem.dim, keys) : sm90::TensorMap{},
                   params});
}

}  // namespace regard::decode::latent
