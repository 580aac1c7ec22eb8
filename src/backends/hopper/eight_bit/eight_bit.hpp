// Forward with 8-bit products: on q, k and v in e4m3, or on 16-bit ones that it rounds.
#pragma once

#include "backends/backend.hpp"

namespace regard::hopper::eight_bit {

// It runs these kernels wherever they can run, even where others would be faster.
inline constexpr std::string_view variant = "8bit";

// These are for a call whose sizes and alignment `hopper` takes.
std::optional<Refusal> check(const Call& call);
bool is_chosen(const Call& call);
Plan plan(const Call& call);

}  // namespace regard::hopper::eight_bit
