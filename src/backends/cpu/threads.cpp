#include "backends/cpu/threads.hpp"

#include <omp.h>

#include <exception>

namespace regard::cpu {
namespace {

// A few microseconds: about what it takes to bring a thread in.
constexpr double least_work = 1 << 19;

}  // namespace

// OpenMP rebuilds its pool whenever a team's size changes, so it is all threads or one.
Threads::Threads(int most, double work) : count_(most > 0 ? most : omp_get_max_threads()) {
  if (work < least_work) count_ = 1;
}

void Threads::for_each(int64_t steps, const std::function<void(int64_t)>& step) const {
  if (count_ == 1 || steps <= 1) {
    for (int64_t index = 0; index < steps; ++index) step(index);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for num_threads(count_) schedule(dynamic)
  for (int64_t index = 0; index < steps; ++index) {
    try {
      step(index);
    } catch (...) {
#pragma omp critical(regard_cpu_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace regard::cpu
