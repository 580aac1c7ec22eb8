// Which kernels a call gets.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

// Rows of `tilings`.
struct Choice {
  const Tiling* of_queries = nullptr;  // forward or dq
  const Tiling* of_keys = nullptr;     // dkdv, dqdkdv, or dk
  const Tiling* of_values = nullptr;   // dv, where it does not fit beside dk
  bool sums_key_bias = false;          // `of_keys` makes dbias

  bool fused() const { return of_keys != nullptr && of_keys->fused(); }
};

std::vector<std::string> variant_names();

// For a call that `hopper` takes in general. Only a variant can be refused.
std::optional<Refusal> check_variant(const Call& call);
// Nothing where no kernel combines its options.
std::optional<Choice> choose_kernels(const Call& call, int32_t multiprocessors);

std::string describe(const Choice& choice);

}  // namespace regard::hopper
