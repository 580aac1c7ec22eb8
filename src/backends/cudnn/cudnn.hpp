// NVIDIA's own kernels, held to the contract as far as they can be. See docs/cudnn.md.
#pragma once

#include "backends/backend.hpp"

namespace regard {

const Backend& cudnn_backend();

}  // namespace regard
