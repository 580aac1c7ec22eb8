#include "backends/cpu/scratch.hpp"

#include <memory>
#include <new>
#include <vector>

namespace regard::cpu {
namespace {

constexpr std::align_val_t alignment{64};
// A thread that holds more than this when it needs none gives all of it back.
constexpr size_t most_kept_bytes = size_t{32} << 20;

}  // namespace

struct Scratch::Stack {
  struct Release {
    void operator()(void* memory) const { ::operator delete(memory, alignment); }
  };

  struct Allocation {
    std::unique_ptr<void, Release> memory;
    size_t bytes = 0;
  };

  std::vector<Allocation> allocations;
  size_t height = 0;
  size_t bytes = 0;
};

Scratch::Scratch() {
  thread_local Stack stack;
  stack_ = &stack;
  height_ = stack.height;
}

Scratch::~Scratch() {
  stack_->height = height_;
  if (height_ == 0 && stack_->bytes > most_kept_bytes) *stack_ = {};
}

void* Scratch::take_bytes(int64_t count, size_t size) {
  if (static_cast<size_t>(count) > PTRDIFF_MAX / size) throw std::bad_alloc();
  const size_t bytes = greater<size_t>(count * size, 1);
  if (stack_->height == stack_->allocations.size()) stack_->allocations.emplace_back();
  Stack::Allocation& allocation = stack_->allocations[stack_->height];
  if (allocation.bytes < bytes) {
    allocation.memory.reset(::operator new(bytes, alignment));
    stack_->bytes += bytes - allocation.bytes;
    allocation.bytes = bytes;
  }
  ++stack_->height;
  return allocation.memory.get();
}

}  // namespace regard::cpu
