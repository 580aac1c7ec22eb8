#pragma once

#include "backends/tile/selection.hpp"

namespace regard::tile {

// Queues all of a call's kernels.
void run_pass(const Call& call, const Selection& selection, Workspace& workspace, arch::Launcher& launcher);

}  // namespace regard::tile
