#pragma once

#include "base/portable.hpp"

#ifdef _OPENMP
#include "base/openmp.hpp"
#endif

namespace regard::reference {

// Runs `step` for each index below `count`, on several threads if the work is large enough. The steps must be
// independent, and must not throw.
template <class Step>
void parallel_for(int32_t count, [[maybe_unused]] int64_t cost_of_step, [[maybe_unused]] int threads,
                  Step step) {
#ifdef _OPENMP
  if (count * cost_of_step >= 1 << 20 && threads != 1) {
    openmp::parallel(openmp::team_size(threads), [&] {
#pragma omp for schedule(dynamic, 4)
      for (int32_t index = 0; index < count; ++index) step(index);
    });
    return;
  }
#endif
  for (int32_t index = 0; index < count; ++index) step(index);
}

}  // namespace regard::reference
