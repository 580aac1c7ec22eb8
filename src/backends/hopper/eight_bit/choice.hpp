// Which calls run on the 8-bit kernels, and on which of them.
#pragma once

#include "backends/backend.hpp"
#include "backends/hopper/eight_bit/tilings.hpp"

namespace regard::hopper::eight_bit {

// This variant forces the 8-bit kernels wherever they can run, even where 16 bits would be faster.
inline constexpr std::string_view variant = "8bit";

// These two assume that `hopper` has accepted the call's sizes and alignment.
std::optional<Refusal> check(const Call& call);
bool is_chosen(const Call& call);

const Kernel& kernel_of(const Problem& problem);
// The tiles of keys that staging makes room for, in each key-value head.
int64_t tiles_per_head(const Problem& problem);

}  // namespace regard::hopper::eight_bit
