// The host's side of the latent kernel, which only a build with `hopper` has.
#pragma once

#include "arch/launcher.hpp"
#include "backends/decode/params.hpp"

namespace regard::decode::latent {

void launch(arch::Launcher& launcher, std::string_view kernel, const arch::Grid& grid, const Params& params);

}  // namespace regard::decode::latent
