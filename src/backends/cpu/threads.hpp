// Hands a call's tasks to OpenMP's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace regard::cpu {

class Threads {
 public:
  // `most` threads, or for 0 the default; but one where `work`, in multiplications, is small.
  Threads(int most, double work);

  int count() const { return count_; }

  // Runs `step` for each index below `steps`, handing them out in order. An exception reaches the caller.
  void for_each(int64_t steps, const std::function<void(int64_t)>& step) const;

  // The same, but a step also learns which one its thread will take next, or -1, so that it can prefetch.
  void for_each_looking_ahead(int64_t steps,
                              const std::function<void(int64_t index, int64_t next)>& step) const;

 private:
  int count_;
};

}  // namespace regard::cpu
