// Forward with 8-bit products, on q, k and v in e4m3 or on 16-bit ones that it quantises. See kernel.cuh.
#pragma once

#include "backends/backend.hpp"

namespace regard::hopper::eight_bit {

// This variant forces the 8-bit kernels wherever they can run, even where 16 bits would be faster.
inline constexpr std::string_view variant = "8bit";

// These three assume that `hopper` has accepted the call's sizes and alignment.
std::optional<Refusal> check(const Call& call);
bool is_chosen(const Call& call);
Plan plan(const Call& call);

}  // namespace regard::hopper::eight_bit
