#pragma once

#include <algorithm>
#include <string_view>

#include "regard/regard.hpp"

namespace regard::test {

// A bfloat16 forward call on a HIP device, with tensors at an address that nothing may touch.
struct HipCall {
  regard_problem problem{.struct_size = sizeof(regard_problem)};
  regard_outputs outputs{.struct_size = sizeof(regard_outputs)};

  explicit HipCall(int device, int64_t batch = 2) {
    problem.device = {REGARD_DEVICE_HIP, device};
    problem.backend = "tile";
    problem.q = problem.k = problem.v = tensor(nowhere(1), REGARD_BFLOAT16, {batch, 100, 3, 64});
    outputs.out = tensor(nowhere(2), REGARD_BFLOAT16, {batch, 100, 3, 64});
  }

  static void* nowhere(uintptr_t place) { return reinterpret_cast<void*>(place << 56); }

  regard_status run(void* stream) const {
    const regard_execution execution{sizeof(regard_execution), stream, nowhere(3), SIZE_MAX};
    return regard_forward(&problem, &outputs, &execution);
  }

  regard_verdict tile_verdict() const {
    const auto verdicts = explain(problem, outputs);
    return *std::ranges::find(verdicts, std::string_view("tile"), &regard_verdict::backend);
  }
};

}  // namespace regard::test
