// The compiled kernels: one for each element type and row of the table of tilings.
#pragma once

#include "arch/launcher.hpp"
#include "backends/hopper/params.hpp"

namespace regard::hopper {

struct Instance {
  void (*launch)(arch::Launcher& launcher, const arch::Grid& grid, const Params& params);
  int shared_bytes;
};

// Each type's kernels are divided among this many object files, so that they compile in parallel.
inline constexpr int objects = 4;

// The kernel for a row of `tilings`, where row % objects == Object.
template <class Element, int Object>
Instance instance_in_object(int row);

}  // namespace regard::hopper
