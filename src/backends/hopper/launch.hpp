// Prepares and launches one attention kernel.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/hopper/estimates.hpp"
#include "backends/hopper/small/small.hpp"

namespace regard::hopper {

class KernelLaunch {
 public:
  // Queues the small kernels that this one needs. A group of heads is divided into `parts`.
  KernelLaunch(const gpu::Context& context, const gpu::VisibilitySummary& visibility, const Tiling& tiling,
               int32_t parts = 1);

  // For what the caller adds or changes between launches.
  Params& params() { return params_; }

  // Whether `launch` needs a counter, which must hold 0.
  bool needs_counter() const;
  // One of its own, cleared, or null.
  uint32_t* take_counter() const;
  // For a tiling of the table.
  void launch(uint32_t* counter);
  // For any other, whose caller maps the tensors and launches. It gives the blocks, or 0 for no launch.
  int32_t blocks_to_launch(uint32_t* counter);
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
