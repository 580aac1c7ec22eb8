// Temporary memory for the kernels.
#pragma once

#include <cstddef>

#include "base/portable.hpp"

namespace regard::cpu {

// Uninitialised arrays, aligned to cache lines, which last as long as this object. They come from a stack
// that each thread keeps between calls, because touching fresh pages would cost a small call more than its
// work.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Only the thread's newest Scratch may take memory.
  template <class T>
  REGARD_INLINE T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

  template <class T>
  REGARD_INLINE T* take_zeros(int64_t count) {
    T* array = take<T>(count);
    __builtin_memset(static_cast<void*>(array), 0, count * sizeof(T));
    return array;
  }

 private:
  struct Stack;

  void* take_bytes(int64_t count, size_t size);

  Stack* stack_;
  size_t height_;
};

}  // namespace regard::cpu
