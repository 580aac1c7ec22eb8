// What a call asks of a kernel, and whether a tiling can give it.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

// The features that at least one kernel of the family takes.
Features features_of(Family family);

// The extras that this tiling would need for the call, whether or not it has them. Those for the bias's
// gradients are not included: passes.cpp sets them for each launch.
Extras extras_for(const Call& call, const Tiling& tiling);

// Whether the tiling's kernel can run the call: its head dims, features and extras all suffice.
bool takes(const Tiling& tiling, const Call& call);

// Whether dbias has one value for each key, and may be summed by atomics. A kernel that owns keys and has
// `Extras::key_bias` can then compute it beside dk.
bool has_key_bias_gradient(const Call& call);

}  // namespace regard::hopper
