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
  // The call as the kernels see it: copies have replaced their inputs, and repaired offsets the given ones.
  Call call;
  Workspace& workspace;
  arch::Launcher& launcher;
  // The launcher for kernels that make the work list, whose results no later kernel may change. When a run
  // reuses an earlier run's list, this is a `DryRun`.
  arch::Launcher& list_launcher;
  // Each is [batch][max_length of its side], or null where the call has no segments.
  const SegmentToken* query_tokens = nullptr;
  const SegmentToken* key_tokens = nullptr;
  // If the call ends with finish_kernel.hpp, `merge_parts` may leave one merge here for that kernel to do.
  Parts* last_merge = nullptr;
};

}  // namespace regard::gpu
