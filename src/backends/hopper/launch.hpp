// Prepares and launches one attention kernel.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/hopper/estimates.hpp"
#include "backends/hopper/small/small.hpp"

namespace regard::hopper {

// Fills in a kernel's `Params`: its extras, its schedule and its tensor maps. In a dry run it takes the same
// workspace, and launches nothing.
class KernelLaunch {
 public:
  // Queues the kernel that makes the work list, if one is needed. `parts` is from `parts_of_group`.
  KernelLaunch(const gpu::Context& context, const gpu::VisibilitySummary& visibility, const Tiling& tiling,
               int32_t parts = 1);

  // The caller may add to these, and change them between launches.
  Params& params() { return params_; }

  // Whether `launch` needs a counter from which blocks claim items. The counter must start at 0.
  bool needs_counter() const;
  // Takes a counter from the workspace and queues its clearing. Returns null if none is needed.
  uint32_t* take_counter() const;
  // Launches the kernel. The tiling must be a row of `tilings`.
  void launch(uint32_t* counter);
  // Replaces `launch` for the 8-bit and tangent kernels, whose callers map the tensors and launch for
  // themselves. Returns the number of blocks, or 0 if there is nothing to launch.
  int32_t blocks_to_launch(uint32_t* counter);
  // A tensor map whose box is one warpgroup's rows of an own tile.
  sm90::TensorMap map_own(const View& view, int32_t dim) const;

 private:
  void choose_extras();
  void schedule(int32_t parts);
  void list_work();
  void order_densely();
  int64_t cache_bytes() const;
  SectionLimits section_limits() const;
  void map_tensors();
  void map_results();

  const gpu::Context& context_;
  const Tiling& tiling_;
  const Side& own_;
  const Side& other_;
  Params params_;
  int32_t blocks_ = 0;
  bool listed_ = false;
};

}  // namespace regard::hopper
