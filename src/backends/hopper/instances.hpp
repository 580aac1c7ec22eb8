// The compiled kernels: one for each element type and row of the table of tilings.
#pragma once

#include "backends/hopper/params.hpp"

namespace regard::hopper {

struct Instance {
  void (*kernel)(Params) = nullptr;
  size_t shared_bytes = 0;
};

// The rows are dealt out to this many translation units for each type, to compile side by side.
inline constexpr int shares = 4;

// For a row whose number leaves this remainder.
template <class Element, int Share>
Instance instance_in_share(int row);

}  // namespace regard::hopper
