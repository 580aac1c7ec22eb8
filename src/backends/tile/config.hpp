// The shape of one compiled kernel.
//
// A block *owns* a *strip* of one side's tokens: queries for out and dq, and keys for dk and dv. It walks
// over the *other* side, one tile in each *step*. In a tile of scores the own tokens are the rows, so a block
// that owns keys holds the scores transposed. To serve both sides, the code names a side's two tensors by
// their width: `qk` is q or k, and `vo` is v, out or dout.
#pragma once

#include "arch/kernel.hpp"
#include "backends/gpu/delta_kernel.hpp"
#include "semantics/segments.hpp"

namespace regard::tile {

// What a kernel computes, one bit for each result.
enum class Job : uint8_t {
  out = 1,
  dq = 2,
  dk = 4,
  dv = 8,
  dbias = 16,
  dkv = dk | dv,
  dqk = dq | dk,
  dqkv = dq | dk | dv,
  // With this bit, it computes the tangents of those results.
  tangent = 32,
  tout = out | tangent,
  tdq = dq | tangent,
  tdkv = dkv | tangent,
  tdbias = dbias | tangent,
};

enum class Family : uint8_t {
  // Takes sinks, and the options that leave each token one interval to see: causality, windows, lengths,
  // packing and runs of segments. Rows must be aligned chunks, and the scale positive.
  plain,
  // Takes every option but a score function, with any strides.
  general,
  // `general` with a score function. The first loops over the function's nodes; the second is compiled with
  // them at run time.
  interpreted,
  compiled,
};

// Matrix units multiply a float32 as the sum of three bfloat16s. Each of the three has its own matrix, or
// *plane*.
REGARD_INLINE constexpr int planes_of(DType type) { return type == DType::float32 ? 3 : 1; }

// What a kernel with tangents multiplies, of either side: q or k, its tangent, dout or v, and v's tangent.
enum class Operand : uint8_t { qk, tqk, vo, tvo };

struct Config {
  DType type;
  Job job;
  Family family;
  // With `piece` 0, `dim` and `dim_v` are the largest head dims, and the block's own tokens stay in shared
  // memory. Otherwise the kernel is *pieced*, and takes any head dim: dot products go `piece` columns at a
  // time, and each block writes one *slice* of the result, `dim` or `dim_v` columns wide.
  int dim, dim_v, piece;
  int rows, columns;
  int waves, resident_blocks;
  // Only wide_backward.hpp has several waves across a tile's columns, or two stages of the other side.
  int waves_across = 1, stages = 1;
  // Leaves the other options' code out of a compiled kernel, for a call that would be `plain` but for its
  // score function and a block-sparse mask.
  bool bare = false;

  REGARD_INLINE constexpr bool general() const { return family >= Family::general; }
  REGARD_INLINE constexpr bool has_options() const { return general() && !bare; }
  REGARD_INLINE constexpr bool has_function() const { return family >= Family::interpreted; }
  REGARD_INLINE constexpr bool pieced() const { return piece != 0; }
  REGARD_INLINE constexpr bool does(Job part) const {
    return (static_cast<int>(job) & static_cast<int>(part)) != 0;
  }
  REGARD_INLINE constexpr bool owns_keys() const { return does(Job::dkv); }
  // Whether it writes something as wide as q and k, and something as wide as v and out.
  REGARD_INLINE constexpr bool writes_qk() const { return does(Job::dqk); }
  REGARD_INLINE constexpr bool writes_vo() const { return does(Job::out) || does(Job::dv); }
  // Whether it owns keys and can also add to dq atomically; see dq_sums.hpp.
  REGARD_INLINE constexpr bool can_share_dq() const { return owns_keys() && does(Job::dq); }
  // Whether it can also add to drelative_bias and dscore_floats.
  REGARD_INLINE constexpr bool can_add_terms() const { return general() && job == Job::dq; }
  REGARD_INLINE constexpr bool has_tangents() const { return does(Job::tangent); }
  // With tangents, how many of a side's `Operand`s it takes.
  REGARD_INLINE constexpr int operands(bool of_keys) const { return of_keys ? 4 : does(Job::out) ? 2 : 3; }
  REGARD_INLINE constexpr bool is_wide() const { return waves_across > 1; }
  REGARD_INLINE constexpr int wave_rows() const { return rows * waves_across / waves; }
  REGARD_INLINE constexpr int wave_columns() const { return columns / waves_across; }
  // Where a wave's part of a tile begins.
  REGARD_INLINE constexpr int first_row(int wave) const { return wave / waves_across * wave_rows(); }
  REGARD_INLINE constexpr int first_column(int wave) const { return wave % waves_across * wave_columns(); }
};

// Where things lie in a block's shared memory.
struct SharedPlan {
  arch::SharedAddress tokens = 0, query_terms = 0;
  arch::SharedAddress own_qk = 0, own_vo = 0, other_qk = 0, other_vo = 0;
  arch::SharedAddress own_piece = 0, other_piece = 0, ds = 0, weights = 0;
  arch::SharedAddress result_qk = 0, result_vo = 0;  // staging for results, which reuses the operands' memory
  uint32_t bytes = 0;

  REGARD_INLINE constexpr explicit SharedPlan(const Config& config) {
    const bool resident = !config.pieced();
    const int planes = planes_of(config.type);
    tokens = take(config.rows * sizeof(SegmentToken));
    query_terms = take(config.owns_keys() ? config.columns * sizeof(gpu::QueryTerms) : 0);
    const uint32_t operands = bytes;
    // A kernel with tangents has a piece of each operand, and nothing else.
    const bool tangents = config.has_tangents();
    const auto pieces = [&](bool of_keys) { return tangents ? config.operands(of_keys) : 1; };
    own_qk = take_matrix(resident, planes * config.rows, config.dim);
    own_vo = take_matrix(resident && config.writes_qk(), planes * config.rows, config.dim_v);
    const int other_rows = config.stages * planes * config.columns;
    other_qk = take_matrix(!tangents && (resident || config.writes_qk()), other_rows, config.dim);
    other_vo = take_matrix(!tangents && (resident || config.writes_vo()), other_rows, config.dim_v);
    own_piece = take_matrix(!resident, pieces(config.owns_keys()) * planes * config.rows, config.piece);
    other_piece = take_matrix(!resident, pieces(!config.owns_keys()) * planes * config.columns, config.piece);
    ds = take_matrix(config.can_share_dq(), planes * config.rows, config.columns);
    weights = take_matrix(config.is_wide(), planes * config.rows, config.columns);

    const uint32_t while_walking = bytes;
    bytes = operands;
    result_qk = take_matrix(planes == 1 && !config.does(Job::out) && config.job != Job::dv, config.rows,
                            config.does(Job::dbias) ? config.columns : config.dim);
    result_vo = take_matrix(planes == 1 && config.writes_vo(), config.rows, config.dim_v);
    bytes = greater(bytes, while_walking);
  }

 private:
  REGARD_INLINE constexpr arch::SharedAddress take(size_t count) {
    bytes += count;
    return bytes - count;
  }

  REGARD_INLINE constexpr arch::SharedAddress take_matrix(bool needed, int rows, int columns) {
    return take(needed ? arch::shared_matrix_bytes(rows, columns) : 0);
  }
};

}  // namespace regard::tile
