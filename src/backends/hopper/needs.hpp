// What a call asks of a kernel, and whether a tiling can give it.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

// What some kernel of a family takes.
Features features_of(Family family);

// Those that a kernel needs for the call, less the bias's gradient. It may lack some.
Extras extras_for(const Call& call, const Tiling& tiling);

bool takes(const Tiling& tiling, const Call& call);

// Whether a kernel that owns keys, and has `Extras::key_bias`, may sum dbias.
bool has_key_bias_gradient(const Call& call);

}  // namespace regard::hopper
