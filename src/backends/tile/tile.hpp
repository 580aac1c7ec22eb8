// Every option, on any GPU with a matrix unit. docs/tile.md describes it.
#pragma once

#include "backends/backend.hpp"

namespace regard {

const Backend& tile_cuda_backend();
const Backend& tile_hip_backend();
const Backend& tile_emulated_backend();  // on the CPU, for tests

}  // namespace regard
