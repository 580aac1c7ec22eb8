// Inputs that a back end cannot read, or reads slowly, are first copied to dense, aligned rows in the
// workspace.
#pragma once

#include "backends/gpu/context.hpp"

namespace regard::gpu {

struct Copies : std::vector<const Argument*> {
  // An e4m3 q becomes bfloat16, which holds it exactly, and its descale joins k's. What is left is a call
  // with an e4m3 cache.
  bool widens_queries = false;
};

// Whether a back end's kernels can address a tensor that has q's or k's rows.
using Addressable = bool (*)(const View& view, const Shape& shape);

// Those of q, k, v, and in backward out and dout, that are not addressable.
Copies choose_unaddressable(const Call& call, Addressable addressable);

// For kernels that multiply in 16 bits or more: those, and an e4m3 q. Also the bias, if `with_bias` or if it
// is strided along the keys, which is how every kernel reads it.
Copies choose_copies(const Call& call, Addressable addressable, bool with_bias = false);

// For kernels that read rows in chunks of 16 bytes.
std::optional<Refusal> check_head_dims(const Problem& problem, int32_t largest);

// Refuses what a copy cannot or should not make addressable: a result, or a cache that the call reads only
// once, where copying would take longer than attention does on a kernel that reads it in place.
std::optional<Refusal> check_alignment(const Call& call, Addressable addressable);

// With so few queries, a call is bound by reading its keys.
inline constexpr int32_t few_queries = 16;

// Queues the copies, and points the context's call at them.
void make_copies(const Copies& copies, Context& context);

// The call as its kernels would get it, less the copies' addresses.
Call with_copies(const Call& call, const Copies& copies);

}  // namespace regard::gpu
