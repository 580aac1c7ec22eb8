#pragma once

#include "backends/backend.hpp"

namespace regard {

const Backend& cpu_backend();

}  // namespace regard
