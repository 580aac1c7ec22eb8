// The kernels of one call.
#pragma once

#include "backends/gpu/context.hpp"
#include "backends/short/params.hpp"

namespace regard::short_keys {

std::string kernel_name(const Call& call, const Schedule& schedule);

// See `Params::scales_first`.
void launch(const gpu::Context& context, const std::string& kernel, const Schedule& schedule,
            bool scales_first);

}  // namespace regard::short_keys
