// Which calls the tile kernels share with the decode kernels; see decode/mixed_batch.hpp.
#pragma once

#include "backends/gpu/plan.hpp"

namespace regard::tile {

// Whether the prompts' part of an e4m3 cache is first widened to q's type.
bool widens(const Call& call, const arch::DeviceLimits& limits);

bool is_mixed_batch(const Call& call, const arch::DeviceLimits& limits);

}  // namespace regard::tile
