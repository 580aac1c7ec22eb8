// The compiled kernels: one for each element type and row of the table of tilings.
#pragma once

#include "arch/launcher.hpp"
#include "backends/hopper/params.hpp"

namespace regard::hopper {

struct Instance {
  void (*launch)(arch::Launcher& launcher, const arch::Grid& grid, const Params& params);
  int shared_bytes;
};

// The rows are dealt out to this many object files for each type, to compile side by side.
inline constexpr int objects = 4;

// For a row whose number leaves this remainder.
template <class Element, int Object>
Instance instance_in_object(int row);

}  // namespace regard::hopper
