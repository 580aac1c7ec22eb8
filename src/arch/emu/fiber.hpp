// Stacks that take turns on one thread. The emulator switches for each lane of each instruction, and
// swapcontext makes a system call every time, so x86-64 has a switch of its own.
#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace regard::emu {

class Fiber {
 public:
  // Drops whatever it was running. `body` begins at the next switch to it, and must never return.
  void restart(void (*body)());

  // Suspends this fiber, which must be the running one. A fiber that was never restarted stands for the
  // thread's own stack.
  void switch_to(Fiber& next);

 private:
  // Not a power of two, or the tops of all stacks would compete for the same cache lines.
  static constexpr size_t stack_bytes = 65 * 1024 + 64;
  struct alignas(16) Stack {
    std::byte bytes[stack_bytes];
  };

  std::unique_ptr<Stack> stack_;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace regard::emu
