#include "arch/emu/fiber.hpp"

#include <algorithm>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef __x86_64__
extern "C" void regard_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl regard_switch_stacks
  .hidden regard_switch_stacks
regard_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace regard::emu {

void Fiber::restart(void (*body)()) {
  if (!stack_) stack_ = std::make_unique_for_overwrite<Stack>();
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(stack_->bytes, stack_bytes);  // dropped frames leave their red zones behind
#endif
#ifdef __x86_64__
  // Six saved registers, the address that the switch returns to, and a null one for `body`'s caller.
  void** frame = reinterpret_cast<void**>(std::end(stack_->bytes)) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(body);
  stack_pointer_ = static_cast<void*>(frame);
#else
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_->bytes, .ss_size = stack_bytes};
  makecontext(&context_, body, 0);
#endif
}

void Fiber::switch_to(Fiber& next) {
#ifdef __x86_64__
  regard_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
}

}  // namespace regard::emu
