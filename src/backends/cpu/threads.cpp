#include "backends/cpu/threads.hpp"

#include <atomic>
#include <exception>

#include "base/openmp.hpp"

namespace regard::cpu {
namespace {

// In multiplications. They take a few microseconds, as does waking a thread.
constexpr double least_work = 1 << 19;

}  // namespace

// OpenMP rebuilds its pool whenever a team's size changes, so it is all threads or one.
Threads::Threads(int most, double work) : count_(work < least_work ? 1 : openmp::team_size(most)) {}

void Threads::for_each(int64_t steps, const std::function<void(int64_t)>& step) const {
  for_each_looking_ahead(steps, [&](int64_t index, int64_t /*next*/) { step(index); });
}

void Threads::for_each_looking_ahead(int64_t steps, const std::function<void(int64_t, int64_t)>& step) const {
  if (count_ == 1 || steps <= 1) {
    for (int64_t index = 0; index < steps; ++index) step(index, index + 1 < steps ? index + 1 : -1);
    return;
  }
  std::atomic<int64_t> unclaimed = 0;
  std::exception_ptr failure;
  openmp::parallel(count_, [&] {
    try {
      for (int64_t index = unclaimed++; index < steps;) {
        // The first steps are the longest and the last even out the loads, so those go to whoever is free.
        const bool claims_early = index >= count_ && unclaimed < steps - 2 * count_;
        const int64_t next = claims_early ? unclaimed++ : -1;
        step(index, next < steps ? next : -1);
        index = claims_early ? next : unclaimed++;
      }
    } catch (...) {
#pragma omp critical(regard_cpu_failure)
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace regard::cpu
