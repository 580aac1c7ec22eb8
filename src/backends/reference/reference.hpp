// The contract written out in float64: unfused, slow, and meant to be checked by eye.
#pragma once

#include "backends/backend.hpp"

namespace regard {

const Backend& reference_backend();

}  // namespace regard
