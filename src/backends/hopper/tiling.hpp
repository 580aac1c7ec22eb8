// The compile-time choices that make one kernel, and the table of the kernels that are built.
//
// Every kernel keeps a tile of its *own* tokens in shared memory, and streams tiles of the *other* side past
// it. Forward and dq own queries and stream keys; the other backward jobs own keys and stream queries. Own
// tokens are the rows of a tile of scores, and the other side's are its columns.
//
// Each side has two tensors: `qk` is its q or k, and `vo` is its dout or v.
#pragma once

#include "backends/hopper/extras.hpp"
#include "semantics/problem.hpp"

namespace regard::hopper {

// The results that a kernel computes. `forward` and `dq` own queries, and the rest own keys.
enum class Job : uint8_t { forward, dq, dkdv, dqdkdv };

// Which options are compiled into a kernel. In a `plain` one, each token sees an interval of the other side,
// and nothing is added to the scores. A `lean` one adds the common options, at one branch a tile each; in
// backward it has only those that work with `folded`. A `general` one has the rare options too.
enum class Family : uint8_t { plain, lean, general };

// Ways to schedule the same work. Which are faster depends on the rest of the tiling.
enum Pipelining : uint8_t {
  ping_pong = 1,     // warpgroups take turns to start q·k, so one's softmax overlaps another's product
  ping_pong_pv = 2,  // in forward, they take turns at p·v. With both, one turn spans p·v and the next q·k
  paced = 4,         // scheduling fences make ptxas alternate slices of the softmax and of the product
  overlapped = 8,    // in forward, a step's q·k starts before the previous step's p·v has ended
  folded = 16,       // where keys are owned, the products themselves subtract lse and delta; see terms.cuh
  paired = 32,       // in dkdv, two warpgroups share their keys and make one result each; see paired.cuh
};

// A kernel with a score function is compiled at run time, from a row of the table. A `learned` function is
// also differentiated by its captured floats, into dscore_floats.
enum class Function : uint8_t { none, applied, learned };  // the last also sums dscore_floats

struct Tiling {
  Job job;
  Family family;
  int dim, dim_v;  // the largest head dims that the kernel takes
  int groups;      // of 64 own tokens, each with a consumer warpgroup or a pair of them
  int columns;     // the other side's tokens in one step
  // Pipeline depths: how many buffers of shared memory each kind of tile has.
  int own_stages, qk_stages, vo_stages;
  int bias_stages;  // with 0, a general kernel reads a bias from global memory
  int pipelining;
  Function function = Function::none;

  constexpr int rows() const { return 64 * groups; }
  constexpr bool has(Pipelining choice) const { return (pipelining & choice) != 0; }
  constexpr int consumers() const { return has(paired) ? 2 * groups : groups; }  // in warpgroups
  constexpr int threads() const { return 128 * (consumers() + 1); }
  constexpr bool plain() const { return family == Family::plain; }
  constexpr bool general() const { return family == Family::general; }
  constexpr bool has_function() const { return function != Function::none; }
  constexpr Tiling with(Function compiled) const {
    Tiling tiling = *this;
    tiling.function = compiled;
    return tiling;
  }
  constexpr bool owns_queries() const { return job == Job::forward || job == Job::dq; }
  constexpr bool makes_ds() const { return job != Job::forward; }
  constexpr bool makes_dv() const { return !owns_queries(); }
  constexpr bool fused() const { return job == Job::dqdkdv; }
  // With two buffers for own tiles, an item's results are written over its own tile and stored from there by
  // TMA, while the next item uses the other buffer.
  constexpr bool stages_results() const { return own_stages > 1; }
  // Consumers that have registers to spare read some flags early, and keep them in registers.
  constexpr bool has_spare_registers() const {
    return plain() || (consumers() == 2 && !has_function() && !(fused() && columns > 64));
  }
  // A block-sparse mask needs each step to lie within one of its blocks.
  constexpr bool takes_blocks() const {
    return sparse_block_tokens % rows() == 0 && sparse_block_tokens % columns == 0;
  }
  // A boolean mask is read as words of 32 bits, so a tile must be whole words wide.
  constexpr bool takes_masks() const { return !plain() && columns % 32 == 0; }
  // The depth of the bias ring, which carries bias tiles or bias lines (bias_lines.cuh). A lean fused kernel
  // that has no room for tiles still has room for lines.
  constexpr int bias_buffers() const {
    return bias_stages == 0 && family == Family::lean && fused() ? 2 : bias_stages;
  }
  // The extras that are compiled into the kernel.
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
  // The accumulator registers of a consumer thread: those of the results, the scores and dp.
  constexpr int accumulator_registers() const {
    if (has(paired)) return greater(dim, dim_v) / 2 + columns;
    const int sums = (makes_ds() ? dim : 0) + (job == Job::forward || makes_dv() ? dim_v : 0);
    return (sums + (makes_ds() ? 2 : 1) * columns) / 2;
  }
  // In a fused kernel, each warpgroup makes 64 rows and this many columns of a tile of dq.
  constexpr int dq_piece_columns() const { return lesser(dim, 64); }
};

// The rows are in order of job, family and head dims, and the alternates come last. In a build for tuning,
// adjacent rows with the same job, family and head dims are candidates, each of which a variant can name.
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
