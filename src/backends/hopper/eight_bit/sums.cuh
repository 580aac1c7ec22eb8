// Two-level accumulation of `out`, which keeps it accurate over any number of keys.
//
// The tensor cores truncate each e4m3 product 13 bits below the leading bit of the accumulator, so the error
// grows with the sum. At intervals the *recent* sum in registers is therefore *promoted*: added in float32 to
// an *older* sum in shared memory, and started again.
#pragma once

#include "backends/hopper/eight_bit/rounding.cuh"

namespace regard::hopper::eight_bit {

template <int Dim>
class LongSums {
  // Without room for float32, the older sum is in bfloat16, and its rounding error stays in the recent sum.
  static constexpr bool lacks_room = Dim > 128;
  static constexpr int per_chunk = lacks_room ? 8 : 4;
  static constexpr int chunks = Fragment<Dim>::size / per_chunk;

 public:
  struct Store {
    uint4 chunk[chunks][group_threads];
  };

  Fragment<Dim> recent;

  REGARD_SM90 void clear() {
    recent.clear();
    has_older_ = false;
  }

  // The softmax calls this at every tile for a row of negative scores, so factors of 1 return early.
  REGARD_SM90 void scale_rows(const float (&factor)[2]) {
    if (!any_lane(factor[0] != 1 || factor[1] != 1)) return;
    recent.scale_rows(factor);
    unrolled<2>([&](int half) { older_scale_[half] *= factor[half]; });
  }

  REGARD_SM90 void promote(Store& store) {
    join(store);
    unrolled<chunks>([&](int n) {
      uint32_t word[4];
      unrolled<4>([&](int k) {
        if constexpr (lacks_room) {
          const int i = per_chunk * n + 2 * k;
          word[k] = pack_pair<BFloat16>(recent[i], recent[i + 1]);
          unrolled<2>([&](int which) { recent[i + which] -= unpack<BFloat16>(word[k], which); });
        } else {
          word[k] = __float_as_uint(recent[per_chunk * n + k]);
        }
      });
      mine(store, n) = {word[0], word[1], word[2], word[3]};
    });
    if constexpr (!lacks_room) recent.clear();
    has_older_ = true;
    older_scale_[0] = older_scale_[1] = 1;
  }

  // Leaves the whole sum in `recent`.
  REGARD_SM90 void join(Store& store) {
    if (!has_older_) return;
    unrolled<chunks>([&](int n) {
      const uint4 chunk = mine(store, n);
      const uint32_t word[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      unrolled<per_chunk>([&](int k) {
        const int i = per_chunk * n + k;
        const float older = lacks_room ? unpack<BFloat16>(word[k / 2], k % 2) : __uint_as_float(word[k % 4]);
        recent[i] = fmaf(older, older_scale_[half_of(i)], recent[i]);
      });
    });
  }

 private:
  REGARD_SM90 static uint4& mine(Store& store, int n) { return store.chunk[n][threadIdx.x % group_threads]; }

  bool has_older_ = false;
  float older_scale_[2] = {1, 1};  // rescaling that has yet to be applied to the older sum
};

}  // namespace regard::hopper::eight_bit
