#pragma once

#include "arch/launcher.hpp"
#include "backends/backend.hpp"
#include "base/workspace.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

// What the launches of one call share. Code that takes it queues kernels on the launcher and takes arrays
// from the workspace, so with `arch::DryRun` and no memory it only measures them.
struct Context {
  // Its copies stand in for their inputs, and its offsets are in range and in order.
  Call call;
  Workspace& workspace;
  arch::Launcher& launcher;
  // Each is [batch][max_length of its side], or null where the call has no segments.
  const SegmentToken* query_tokens = nullptr;
  const SegmentToken* key_tokens = nullptr;
};

}  // namespace regard::gpu
