#pragma once

#include "backends/backend.hpp"

namespace regard {

// Tensor-core kernels for sm_90a: wgmma, TMA, producer and consumer warps. docs/hopper.md has the design.
const Backend& hopper_backend();

}  // namespace regard
