// Whether the kernels that were built can run on a GPU.
#pragma once

#include <algorithm>
#include <span>

#include "base/error.hpp"

namespace regard::cuda {

// Both are numbered as CUDART_VERSION is: 13000 for 13.0.
struct Versions {
  int compiler, driver;
};

// Says why the kernels cannot run on the architecture, or returns "" if they can. `built` lists the
// architectures that have machine code, oldest first. The oldest also has PTX.
inline std::string why_no_code(std::span<const int> built, int architecture, Versions versions) {
  if (architecture < built.front()) return sentence("but the kernels need sm_", built.front(), " or later");
  const auto runs_there = [&](int code) { return code / 10 == architecture / 10 && code <= architecture; };
  if (std::ranges::any_of(built, runs_there) || versions.driver >= versions.compiler) return "";
  const auto name = [](int version) { return sentence(version / 1000, '.', version % 1000 / 10); };
  return sentence("which runs only this build's PTX, but the driver is for CUDA ", name(versions.driver),
                  " and cannot compile that of ", name(versions.compiler), ": update it, or add ",
                  architecture, " to REGARD_CUDA_ARCHITECTURES");
}

}  // namespace regard::cuda
