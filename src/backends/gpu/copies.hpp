// Inputs that a back end cannot read, or reads slowly, are first copied to dense, aligned rows in the
// workspace.
#pragma once

#include "backends/gpu/context.hpp"

namespace regard::gpu {

// The arguments to copy.
struct Copies : std::vector<const Argument*> {
  // Whether q's copy also widens it from e4m3 to bfloat16, which is exact. Its descale is folded into k's, so
  // the kernels see only a call with an e4m3 cache.
  bool widens_queries = false;
};

// Whether a back end's kernels can address a tensor that has q's or k's rows.
using Addressable = bool (*)(const View& view, const Shape& shape);

// The inputs with q's or k's rows (such as v, and in backward out and dout) that are not addressable.
Copies choose_unaddressable(const Call& call, Addressable addressable);

// The copies for kernels that multiply in 16 bits or more: the unaddressable inputs, and an e4m3 q. A bias
// that varies along the keys is copied too, if `with_bias` or if it is not contiguous along them.
Copies choose_copies(const Call& call, Addressable addressable, bool with_bias = false);

// For kernels that read rows in chunks of 16 bytes.
std::optional<Refusal> check_head_dims(const Problem& problem, int32_t largest);

// Refuses an unaddressable result, which no copy can mend. Unless the back end is named, it also refuses an
// unaddressable cache: a later back end reads that in place, in less time than a copy would take.
std::optional<Refusal> check_alignment(const Call& call, Addressable addressable);

// With up to this many queries a sequence, a call is bound by reading its keys.
inline constexpr int32_t few_queries = 16;

// Queues the copies, and points the context's call at them.
void make_copies(const Copies& copies, Context& context);

// The call as its kernels will see it, for planning. The copies have their strides and types, but no
// addresses.
Call with_copies(const Call& call, const Copies& copies);

}  // namespace regard::gpu
