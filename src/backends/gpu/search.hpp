#pragma once

#include "arch/kernel.hpp"

namespace regard::gpu {

// Binary search: the last n below `count` that passes `test`, or else 0. The numbers that pass must come
// first. Even if they do not, as with bad offsets, the result is below `count` or is 0.
template <class Test>
REGARD_DEVICE int32_t last_where(int32_t count, Test test) {
  int32_t last = 0;
  for (int32_t end = count; end - last > 1;) {
    const int32_t middle = last + (end - last) / 2;
    if (test(middle)) {
      last = middle;
    } else {
      end = middle;
    }
  }
  return last;
}

}  // namespace regard::gpu
