// The compile-time choices that make one kernel, and the table of those that are built.
//
// Every kernel keeps a tile of its *own* tokens in place and streams tiles of the *other* side past it.
// A side has a *first* tensor, q or k, and a *second*, dout or v.
#pragma once

#include "base/portable.hpp"

namespace regard::hopper {

// What a kernel computes. The first two own queries, the rest own keys.
enum class Job : uint8_t { forward, dq, dkdv, dk, dv, dqdkdv };

// `plain` knows only visibility by intervals. `general` has every option, behind one branch a tile.
enum class Features : uint8_t { plain, general };

struct Tiling {
  Job job;
  Features features;
  int dim, dim_v;  // the largest head dims that it takes
  int groups;      // consumer warpgroups, of 64 own tokens each
  int columns;     // other tokens in a step
  int own_stages, first_stages, second_stages;
  int bias_stages;       // with 0, a bias is read from global memory
  bool turns;            // whether warpgroups take turns at the tensor cores
  bool paced;            // whether the assembler is held to one slice of the arithmetic for each of a product
  int least_tokens = 0;  // the shortest sequences that it is chosen for

  constexpr int rows() const { return 64 * groups; }
  constexpr int threads() const { return 128 * (groups + 1); }
  constexpr bool general() const { return features == Features::general; }
  constexpr bool owns_queries() const { return job == Job::forward || job == Job::dq; }
  constexpr bool makes_ds() const { return job != Job::forward && job != Job::dv; }
  constexpr bool makes_dv() const { return !owns_queries() && job != Job::dk; }
  constexpr bool fused() const { return job == Job::dqdkdv; }
  // With a second buffer for own tiles, an item's results go out through its own, by the copy engine.
  constexpr bool stages_results() const { return own_stages > 1; }
  // A wide fused kernel has room for just one v, which it is done with sooner than with k.
  constexpr int own_second_stages() const { return !makes_ds() ? 0 : fused() && dim > 64 ? 1 : own_stages; }
  // Whether backward's products leave the consumers so few registers that the producer must give up some
  // more.
  constexpr bool tight() const {
    return job != Job::forward && (makes_ds() ? dim + 2 * columns : columns) + (makes_dv() ? dim_v : 0) > 384;
  }
  // In a fused kernel, each warpgroup makes 64 rows and this many columns of a tile of dq.
  constexpr int dq_piece_columns() const { return lesser(dim, 64); }
};

// Where several rows fit a call, the first is the default and the rest are variants.
inline constexpr Tiling tilings[] = {
#ifdef REGARD_HOPPER_CANDIDATES
#include REGARD_HOPPER_CANDIDATES
#else
#include "backends/hopper/tilings.inc"
#endif
};

inline constexpr int tiling_count = sizeof(tilings) / sizeof(Tiling);

}  // namespace regard::hopper
