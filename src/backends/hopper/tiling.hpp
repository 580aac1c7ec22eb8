// The compile-time choices that make one kernel, and the table of those that are built.
//
// Every kernel keeps a tile of its *own* tokens in place and streams tiles of the *other* side past it.
// A side has two tensors: `qk`, which is q or k, and `vo`, which is v or dout.
#pragma once

#include "base/portable.hpp"

namespace regard::hopper {

// What a kernel computes. The first two own queries, the rest own keys.
enum class Job : uint8_t { forward, dq, dkdv, dk, dv, dqdkdv };

// `plain` knows only visibility by intervals. `general` has every option, behind one branch a tile.
enum class Family : uint8_t { plain, general };

// Ways to schedule the same work. Which are faster depends on the rest of the tiling.
enum Pipelining : uint8_t {
  ping_pong = 1,   // warpgroups start their products by turns, so that one's softmax overlaps another's
  paced = 2,       // the assembler is held to one slice of the arithmetic for each slice of a product
  overlapped = 4,  // in forward, a step's first product starts before the last step's has ended
  folded = 8,      // where a plain kernel owns keys, its products add the queries' terms
};

struct Tiling {
  Job job;
  Family family;
  int dim, dim_v;  // the largest head dims that it takes
  int groups;      // consumer warpgroups, of 64 own tokens each
  int columns;     // other tokens in a step
  int own_stages, qk_stages, vo_stages;
  int bias_stages;  // with 0, a bias is read from global memory
  int pipelining;

  constexpr int rows() const { return 64 * groups; }
  constexpr int threads() const { return 128 * (groups + 1); }
  constexpr bool has(Pipelining choice) const { return (pipelining & choice) != 0; }
  constexpr bool general() const { return family == Family::general; }
  constexpr bool owns_queries() const { return job == Job::forward || job == Job::dq; }
  constexpr bool makes_ds() const { return job != Job::forward && job != Job::dv; }
  constexpr bool makes_dv() const { return !owns_queries() && job != Job::dk; }
  constexpr bool fused() const { return job == Job::dqdkdv; }
  // With a second buffer for own tiles, an item's results go out through its own, by TMA.
  constexpr bool stages_results() const { return own_stages > 1; }
  // If so, consumers fetch some flags early and hold them.
  constexpr bool has_spare_registers() const {
    return !general() || (groups == 2 && !(fused() && columns > 64));
  }
  // Of each consumer thread, while the first products run.
  constexpr int accumulator_registers() const {
    const int sums = (makes_ds() ? dim : 0) + (job == Job::forward || makes_dv() ? dim_v : 0);
    return (sums + (makes_ds() ? 2 : 1) * columns) / 2;
  }
  // In a fused kernel, each warpgroup makes 64 rows and this many columns of a tile of dq.
  constexpr int dq_piece_columns() const { return lesser(dim, 64); }
};

// In order of job, family and size, and then the alternates. For tuning, several rows have one purpose, and
// each is a variant.
inline constexpr Tiling tilings[] = {
#ifdef REGARD_HOPPER_TUNING
#include "backends/hopper/candidates.inc"
#else
#include "backends/hopper/tilings.inc"
#endif
#include "backends/hopper/alternates.inc"
};

inline constexpr int tiling_count = sizeof(tilings) / sizeof(Tiling);

}  // namespace regard::hopper
