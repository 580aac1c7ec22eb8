#pragma once

#include "base/portable.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace regard::reference {

// Runs `step` for each index below `count`. The steps must be independent, and must not throw.
template <class Step>
void parallel_for(int32_t count, [[maybe_unused]] int64_t cost_of_step, [[maybe_unused]] int threads,
                  Step step) {
#ifdef _OPENMP
  const bool worth_threads = count * cost_of_step >= 1 << 20;
#pragma omp parallel for if (worth_threads) num_threads(threads > 0 ? threads : omp_get_max_threads()) \
    schedule(dynamic, 4)
#endif
  for (int32_t index = 0; index < count; ++index) step(index);
}

}  // namespace regard::reference
