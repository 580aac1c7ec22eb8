// How a call is divided among blocks, and how a block lays out its shared memory.
#pragma once

#include <optional>

#include "arch/launcher.hpp"
#include "backends/short/params.hpp"

namespace regard::short_keys {

// Tests force the two extremes, which small calls would not reach.
enum class Division : uint8_t { automatic, coarsest, finest };

struct Job {
  const Problem& problem;
  bool backward = false;
  bool sums_bias_gradient = false;
};

int32_t padded_dim(const Problem& problem);

// For a problem with no empty axis. Empty where no block would fit in shared memory.
std::optional<Schedule> choose_schedule(const Job& job, const arch::DeviceLimits& limits,
                                        Division division = Division::automatic);

}  // namespace regard::short_keys
