#pragma once

#include "backends/backend.hpp"

namespace regard {

// Warp-specialised kernels for sm_90a, built on wgmma and TMA. docs/hopper.md has the design and a glossary,
// and kernel.cuh is the place to start reading the device code.
const Backend& hopper_backend();

}  // namespace regard
