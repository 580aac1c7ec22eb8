#pragma once

#include <cstddef>

#include "base/portable.hpp"

namespace regard {

// Cuts the caller's workspace into arrays. With no memory it returns null pointers and only counts bytes,
// so the code that uses a workspace also measures it.
class Workspace {
 public:
  static constexpr size_t alignment = 256;

  explicit Workspace(void* memory = nullptr)
      : base_(static_cast<std::byte*>(memory) + -reinterpret_cast<uintptr_t>(memory) % alignment) {}

  template <class T>
  T* take(int64_t count) {
    const size_t start = used_;
    used_ += round_up(static_cast<size_t>(count) * sizeof(T), alignment);
    return base_ != nullptr ? reinterpret_cast<T*>(base_ + start) : nullptr;
  }

  // `since(mark)` spans all the arrays taken after `mark()`, so that one memset can clear them.
  enum class Mark : size_t {};
  struct Range {
    std::byte* data = nullptr;
    size_t bytes = 0;
  };

  Mark mark() const { return Mark{used_}; }
  Range since(Mark mark) const {
    const auto start = static_cast<size_t>(mark);
    return {base_ != nullptr ? base_ + start : nullptr, used_ - start};
  }

  size_t bytes_needed() const { return used_ == 0 ? 0 : used_ + alignment; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

}  // namespace regard
