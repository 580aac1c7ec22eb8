// Prepares and launches one attention kernel.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/estimates.hpp"
#include "backends/hopper/small/small.hpp"

namespace regard::hopper {

// What the launches of one call share.
struct Context {
  const Call& call;
  const cuda::DeviceInfo& device;
  Workspace& workspace;
  Stream stream;
  const SegmentToken* query_segments = nullptr;
  const SegmentToken* key_segments = nullptr;
};

class KernelLaunch {
 public:
  // Queues the small kernels that this one needs. A group of heads is divided into `parts`.
  KernelLaunch(const Context& context, const Tiling& tiling, int32_t parts = 1);

  // For what the caller adds or changes between launches.
  Params& params() { return params_; }

  // Whether `launch` needs a counter, which must hold 0.
  bool needs_counter() const;
  void launch(uint32_t* counter);

 private:
  void choose_extras();
  void schedule(int32_t parts);
  int64_t cache_bytes() const;
  SectionLimits section_limits() const;
  void sum_up_visibility();
  void map_tensors();
  void map_results();

  const Context& context_;
  const Tiling& tiling_;
  const Side& own_;
  const Side& other_;
  Params params_;
};

}  // namespace regard::hopper
