// A consumer's place in the sequence of steps. Reads of shared memory are slow while products run. So the
// next step's flags and barrier are read early, at a point where the warp would be waiting anyway.
#pragma once

#include "backends/hopper/shared.cuh"

namespace regard::hopper {

// `Memory` is a StepQueue with a `qk_ring`.
template <Tiling T, class Memory = Shared<T>>
class StepCursor {
 public:
  REGARD_SM90 explicit StepCursor(Memory& shared) : shared_(shared), flags_(shared.await_step(0)) {}

  REGARD_SM90 uint32_t number() const { return number_; }
  REGARD_SM90 StepFlags flags() const { return flags_; }

  REGARD_SM90 StepFlags next_flags() const { return next_flags_; }

  REGARD_SM90 void await_qk_tile() const {
    if (!qk_tile_landed_) [[unlikely]] {
      shared_.qk_ring.wait(number_);
    }
  }

  // Every step must call `read_next_flags` before `advance`. `look_for_next_tile` polls the next step's
  // barrier, so that `await_qk_tile` can usually skip its wait.
  REGARD_SM90 void read_next_flags() { next_flags_ = shared_.await_step(number_ + 1); }
  REGARD_SM90 void look_for_next_tile() {
    qk_tile_landed_ = T.has_spare_registers() && shared_.qk_ring.ready(number_ + 1);
  }

  // Both of those, and frees the previous step unless that ended an item.
  REGARD_SM90 void look_ahead() {
    if (!flags_.first()) shared_.step_ring.release(number_ - 1);
    look_for_next_tile();
    read_next_flags();
  }

  REGARD_SM90 void advance() {
    flags_ = next_flags_;
    ++number_;
  }

 private:
  Memory& shared_;
  uint32_t number_ = 0;
  StepFlags flags_;
  StepFlags next_flags_{};
  bool qk_tile_landed_ = false;
};

}  // namespace regard::hopper
