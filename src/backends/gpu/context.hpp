#pragma once

#include "arch/launcher.hpp"
#include "backends/backend.hpp"
#include "backends/gpu/parts.hpp"
#include "base/workspace.hpp"
#include "semantics/segments.hpp"

namespace regard::gpu {

// What the launches of one call share. Code that takes it queues kernels on the launcher and takes arrays
// from the workspace, so with `arch::DryRun` and no memory it only measures them.
struct Context {
  // Its copies stand in for their inputs, and no two sequences overlap.
  Call call;
  Workspace& workspace;
  arch::Launcher& launcher;
  // For kernels that divide the work by the offsets, and whose results no later kernel changes. It starts
  // nothing where an earlier run has left those results.
  arch::Launcher& list_launcher;
  // Each is [batch][max_length of its side], or null where the call has no segments.
  const SegmentToken* query_tokens = nullptr;
  const SegmentToken* key_tokens = nullptr;
  Parts* last_merge = nullptr;  // left to the call's last kernel, if it has one
};

}  // namespace regard::gpu
