// Memory that will be needed, fetched a few lines at a time from inside other work.
//
// The processor's own prefetchers stop at page boundaries, so they do nothing for short rows that lie far
// apart. And it drops prefetch instructions that come in bursts.
#pragma once

#include "base/portable.hpp"

namespace regard::simd {

class Prefetcher {
 public:
  REGARD_INLINE Prefetcher() { regions_[0] = {}; }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  // Queues rows of `bytes` each, `stride` bytes apart. The newest region is fetched first. Past `capacity`,
  // regions are ignored.
  REGARD_INLINE void expect(const void* first, int64_t bytes, int64_t rows, int64_t stride) {
    if (pending() == capacity || bytes <= 0 || rows <= 0) return;
    if (stride == bytes || stride == 0) {
      bytes += (rows - 1) * stride;
      rows = 1;
    }
    const auto address = reinterpret_cast<uintptr_t>(first);
    *++newest_ = {address & -line, address + bytes, bytes, stride, rows};
  }

  REGARD_INLINE int pending() const { return static_cast<int>(newest_ - regions_); }
  REGARD_INLINE void keep_oldest(int count) { newest_ = regions_ + lesser(pending(), count); }

  // Starts to fetch this many cache lines, into the first or the second level of cache.
  template <int level>
  REGARD_INLINE void advance(int lines) {
    while (lines > 0 && newest_ != regions_) {
      Region& region = *newest_;
      const uintptr_t row_end = region.row_end;
      uintptr_t next = region.next;
      for (; lines > 0 && next < row_end; --lines, next += line) fetch<level>(next);
      region.next = next;
      if (next < row_end) return;
      region.row_end = row_end + region.stride;
      region.next = (region.row_end - region.bytes) & -line;
      if (--region.rows == 0) --newest_;
    }
  }

  // A cheaper `advance` for innermost loops. It fetches into the first level, for lines that are read soon.
  template <int lines>
  REGARD_INLINE void step() {
    const uintptr_t next = newest_->next;
    if (__builtin_expect(next + lines * line < newest_->row_end, true)) {
#pragma GCC unroll 4
      for (int n = 0; n < lines; ++n) fetch<1>(next + n * line);
      newest_->next = next + lines * line;
    } else {
      advance<1>(lines);
    }
  }

 private:
  static constexpr uintptr_t line = 64;
  static constexpr int capacity = 256;

  struct Region {
    uintptr_t next, row_end;
    int64_t bytes, stride, rows;
  };

  template <int level>
  REGARD_INLINE static void fetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - level);
  }

  Region regions_[1 + capacity];  // a stack, whose bottom is an empty sentinel
  Region* newest_ = regions_;
};

}  // namespace regard::simd
