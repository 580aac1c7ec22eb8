// The compile-time choices that make one kernel, and the table of those that are built.
//
// Every kernel keeps a tile of its *own* tokens in place and streams tiles of the *other* side past it.
// A side has two tensors: `qk`, which is q or k, and `vo`, which is v or dout.
#pragma once

#include "backends/hopper/extras.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper {

// What a kernel computes. The first two own queries, the rest own keys.
enum class Job : uint8_t { forward, dq, dkdv, dk, dv, dqdkdv };

// `plain` knows only visibility by intervals. `lean` adds the common options, each behind one branch a tile,
// and in backward only those that leave the queries' terms to the products. `general` has the rest too.
enum class Family : uint8_t { plain, lean, general };

// Ways to schedule the same work. Which are faster depends on the rest of the tiling.
enum Pipelining : uint8_t {
  ping_pong = 1,   // warpgroups start their products by turns, so that one's softmax overlaps another's
  paced = 2,       // the assembler is held to one slice of the arithmetic for each slice of a product
  overlapped = 4,  // in forward, a step's first product starts before the last step's has ended
  folded = 8,      // where keys are owned, the products add the queries' terms
};

// Kernels with a score function are compiled at run time, from a row of the table.
enum class Function : uint8_t { none, applied, learned };  // the last also sums dscore_floats

struct Tiling {
  Job job;
  Family family;
  int dim, dim_v;  // the largest head dims that it takes
  int groups;      // consumer warpgroups, of 64 own tokens each
  int columns;     // other tokens in a step
  int own_stages, qk_stages, vo_stages;
  int bias_stages;  // with 0, a general kernel reads a bias from global memory
  int pipelining;
  Function function = Function::none;

  constexpr int rows() const { return 64 * groups; }
  constexpr int threads() const { return 128 * (groups + 1); }
  constexpr bool has(Pipelining choice) const { return (pipelining & choice) != 0; }
  constexpr bool plain() const { return family == Family::plain; }
  constexpr bool general() const { return family == Family::general; }
  constexpr bool has_function() const { return function != Function::none; }
  constexpr Tiling with(Function compiled) const {
    Tiling tiling = *this;
    tiling.function = compiled;
    return tiling;
  }
  constexpr bool owns_queries() const { return job == Job::forward || job == Job::dq; }
  constexpr bool makes_ds() const { return job != Job::forward && job != Job::dv; }
  constexpr bool makes_dv() const { return !owns_queries() && job != Job::dk; }
  constexpr bool fused() const { return job == Job::dqdkdv; }
  // With a second buffer for own tiles, an item's results go out through its own, by TMA.
  constexpr bool stages_results() const { return own_stages > 1; }
  // If so, consumers fetch some flags early and hold them.
  constexpr bool has_spare_registers() const {
    return plain() || (groups == 2 && !has_function() && !(fused() && columns > 64));
  }
  // A step then lies in one block of a block-sparse mask.
  constexpr bool takes_blocks() const { return rows() == sparse_block_tokens && rows() % columns == 0; }
  // A mask's bits come in words.
  constexpr bool takes_masks() const { return !plain() && columns % 32 == 0; }
  // For tiles or for lines. A lean fused kernel that has no room for tiles still has for lines.
  constexpr int bias_buffers() const {
    return bias_stages == 0 && family == Family::lean && fused() ? 2 : bias_stages;
  }
  constexpr Extras extras() const {
    using E = Extras;
    if (plain()) return {};
    if (has_function()) return {E::dropout | E::dropout_off_grid};
    if (general()) return {~(E::bias_lines | E::line_gradients)};
    Extras extras{E::alibi};
    extras.set(E::cap, job == Job::forward && (groups == 2 || bias_stages == 0));
    const bool has_room = groups == 2 || (accumulator_registers() < 128 && !has(overlapped));
    extras.set(E::dropout, job == Job::forward && has_room);
    extras.set(E::mapped_bias | E::mapped_float_bias, bias_stages > 0);
    extras.set(E::bias_lines, bias_buffers() > 0);
    extras.set(E::bias_gradient, job == Job::dq);
    extras.set(E::line_gradients, !owns_queries());
    return extras;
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
