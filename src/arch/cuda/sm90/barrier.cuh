// mbarriers, the producer-consumer rings that are made of them, and ping-pong between warpgroups.
#pragma once

#include "arch/cuda/sm90/warp.cuh"

namespace regard::sm90 {

// A barrier in shared memory. A phase completes once all its arrivals and all its expected bytes have come.
class Mbarrier {
 public:
  // `arrivals` is the number of warps that arrive in each phase.
  REGARD_SM90 void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals * warp_size)
                 : "memory");
  }

  // Every lane must arrive. One could arrive for its warp, but compute-sanitizer would then report races.
  REGARD_SM90 void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // As `arrive`, and the phase also waits for the cp.async copies that these lanes have started.
  REGARD_SM90 void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    arrive();
  }

  // One lane arrives for its whole warp. The phase also waits for `bytes` bytes of TMA or bulk copies.
  REGARD_SM90 void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;\n"
        "mbarrier.arrive.shared::cta.b64 _, [%0], 32;" ::"r"(address()),
        "r"(bytes)
        : "memory");
  }

  // Returns once the phase of this number is complete. Only its parity is tested, so on a new barrier phase
  // -1 counts as complete.
  REGARD_SM90 void wait(uint32_t phase) {
    asm volatile(
        "{.reg .pred p;\n"

        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 0x989680;\n"

        "@!p bra again;}" ::"r"(address()),
        "r"(phase & 1U)
        : "memory");
  }

  REGARD_SM90 bool complete(uint32_t phase) const {
    uint32_t answer = 0;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(answer)
        : "r"(address()), "r"(phase & 1U)
        : "memory");
    return answer != 0;
  }

  REGARD_SM90 uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A pipeline's pairs of full and empty barriers, for `Stages` buffers that are filled and drained in order.
// Both sides count their *uses* of the ring from 0, and use n is of buffer n % Stages.
template <int Stages>
class Ring {
 public:
  REGARD_SM90 static uint32_t stage(uint32_t n) { return n % Stages; }

  REGARD_SM90 void init(int writers, int reading_warps) {
    for (Mbarrier& barrier : full_) barrier.init(writers);
    for (Mbarrier& barrier : empty_) barrier.init(reading_warps);
  }

  // A writer acquires the buffer, then arrives on `full`.
  REGARD_SM90 void acquire(uint32_t n) { empty_[stage(n)].wait(n / Stages - 1); }
  REGARD_SM90 Mbarrier& full(uint32_t n) { return full_[stage(n)]; }

  // Returns once every reader has released use n.
  REGARD_SM90 void await_release(uint32_t n) { acquire(n + Stages); }

  // Every reader must both `wait` and `release`, even for a buffer that it does not need.
  REGARD_SM90 void wait(uint32_t n) { full_[stage(n)].wait(n / Stages); }
  REGARD_SM90 bool ready(uint32_t n) const { return full_[stage(n)].complete(n / Stages); }
  REGARD_SM90 void release(uint32_t n) { empty_[stage(n)].arrive(); }

 private:
  Mbarrier full_[Stages];
  Mbarrier empty_[Stages];
};

// Ping-pong scheduling, by named barriers: warpgroups take turns to start their products, so that one's
// softmax overlaps another's products. Group 0 has the first turn.
template <int Groups, bool Enabled>
class PingPong {
 public:
  REGARD_SM90 explicit PingPong(int group) : group_(group) {
    if (group == Groups - 1) hand_on();
  }

  REGARD_SM90 void take() const {
    if constexpr (Enabled)
      asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * group_threads) : "memory");
  }

  REGARD_SM90 void hand_on() const {
    const int next = group_ == Groups - 1 ? 0 : group_ + 1;
    if constexpr (Enabled)
      asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * group_threads) : "memory");
  }

 private:
  int group_;
};

// Waits for the rest of the warpgroup, at a barrier that `PingPong` does not use.
template <int Groups>
REGARD_SM90 void meet_in_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + Groups + group), "n"(group_threads) : "memory");
}

// Lets wgmma and bulk copies see this thread's ordinary writes to shared memory.
REGARD_SM90 void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace regard::sm90
