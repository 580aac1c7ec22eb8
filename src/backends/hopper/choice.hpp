// Which kernels a call gets.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

// The kernels of one call, as rows of `tilings`. A null one does not run.
struct Choice {
  const Tiling* of_queries = nullptr;  // forward or dq
  const Tiling* of_keys = nullptr;     // dkdv or dqdkdv
  bool sums_key_bias = false;          // dbias comes from `of_keys`, and not from the dq kernel

  bool fused() const { return of_keys != nullptr && of_keys->fused(); }
};

// The names that a caller may put after "hopper:".
std::vector<std::string> variant_names();

// Refuses the variant that the call names, if that variant cannot run it.
std::optional<Refusal> check_variant(const Call& call);
// Returns nothing if no kernel that is built combines the call's options.
std::optional<Choice> choose_kernels(const Call& call, int32_t multiprocessors);

// The kernels' names as `explain` shows them, such as "dq plain d128/128 192x64".
std::string describe(const Choice& choice);

}  // namespace regard::hopper
