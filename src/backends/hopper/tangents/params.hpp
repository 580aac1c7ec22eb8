// The table and the parameters of the kernels for forward mode and the second pass. They take causal masks,
// windows, lengths, packing and sinks, and no other option. semantics/tangents.hpp has their arithmetic.
#pragma once

#include "backends/hopper/params.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper::tangents {

// `jvp` gives out and its tangent. The second pass runs `dq` and `dkdv`, for the tangents of those gradients.
enum class Pass : uint8_t { jvp, dq, dkdv };

struct Kernel {
  Pass pass;
  int dim;  // the largest head dim that the kernel takes, of q and of v
  int groups, columns, stages;
  int pipelining;

  constexpr bool owns_queries() const { return pass != Pass::dkdv; }
  // How many vo tiles a side has. The keys have v and its tangent. The queries have dout, which has no
  // tangent, and in `jvp` nothing.
  constexpr int query_vo_tensors() const { return pass == Pass::jvp ? 0 : 1; }
  constexpr int own_vo_tensors() const { return owns_queries() ? query_vo_tensors() : 2; }
  constexpr int other_vo_tensors() const { return owns_queries() ? 2 : query_vo_tensors(); }

  // The tiling for the scheduler. `jvp` counts as a dq job, which packs no heads and splits no keys.
  constexpr Tiling tiling() const {
    const Job job = owns_queries() ? Job::dq : Job::dkdv;
    return {job, Family::plain, dim, dim, groups, columns, 1, stages, stages, 0, pipelining};
  }
};

// clang-format off
inline constexpr Kernel kernels[] = {
    {Pass::jvp,   64, 2, 128, 3, ping_pong},
    {Pass::jvp,  128, 2,  64, 2, ping_pong},
    {Pass::dq,    64, 2,  64, 4, ping_pong | paced},
    {Pass::dq,   128, 2,  64, 2, ping_pong | paced},
    {Pass::dkdv,  64, 2,  64, 4, ping_pong | paced},
    {Pass::dkdv, 128, 2,  32, 3, ping_pong | paced},
};
// clang-format on

// A tangent that is not given has its primal's map, and loads as zeros.
struct TangentMap {
  sm90::TensorMap map;
  bool given = false;
};

struct TangentParams {
  Params base;
  TangentMap own_qk, own_vo, other_qk, other_vo;
  View tsinks, tout, tlse;
  View terms, tangent_terms;  // for the second pass; each has a gpu::QueryTerms for every query
};

}  // namespace regard::hopper::tangents
