// The scheduler's message to every other warp of a block: which own tile meets which other tile next.
#pragma once

#include "arch/cuda/sm90/fragment.cuh"
#include "arch/cuda/sm90/tma.cuh"
#include "backends/hopper/params.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

using namespace sm90;  // NOLINT(google-build-using-namespace): it is the language that these kernels are in

struct StepFlags {
  static constexpr uint32_t first_bit = 1;  // of its item
  static constexpr uint32_t last_bit = 2;
  static constexpr uint32_t stop_bit = 4;  // no step at all: the block's work is done
  REGARD_SM90 static constexpr uint32_t visible_bit(int group) { return 0x100U << group; }
  REGARD_SM90 static constexpr uint32_t masked_bit(int group) { return 0x10000U << group; }

  uint32_t bits;

  REGARD_SM90 bool first() const { return (bits & first_bit) != 0; }
  REGARD_SM90 bool last() const { return (bits & last_bit) != 0; }
  REGARD_SM90 bool stop() const { return (bits & stop_bit) != 0; }
  // Whether the warpgroup's rows see any of the tile, and whether they fail to see all of it.
  REGARD_SM90 bool visible(int group) const { return (bits & visible_bit(group)) != 0; }
  REGARD_SM90 bool masked(int group) const { return (bits & masked_bit(group)) != 0; }
  REGARD_SM90 bool any_group_sees_all() const { return (bits & ~(bits >> 8) & 0xFF00U) != 0; }
};

struct TokenTile {
  int32_t begin;  // in the sequence
  int32_t row;    // in the tensor
  int32_t count;  // of real tokens

  // One warpgroup's rows of an own tile.
  REGARD_SM90 TokenTile of_group(int group, int tokens = group_rows) const {
    const int32_t before = lesser(group * tokens, count);
    return {begin + before, row + before, lesser(count - before, tokens)};
  }
};

template <Tiling T>
inline constexpr bool takes_drafts = T.general() && T.job == Job::forward;

template <Tiling T>
inline constexpr bool descales_by_unit = T.plain() && T.job == Job::forward;

// Of one warpgroup.
template <Tiling T>
REGARD_SM90 int32_t group_tokens(const Params& params) {
  return T.job == Job::forward ? params.schedule.group_tokens : group_rows;
}

template <Tiling T>
REGARD_SM90 BasicBox<T.job == Job::forward> own_box(const Params& params, const TensorMap& map, int32_t batch,
                                                    int32_t head, TokenTile own, int group) {
  const TokenTile rows = own.of_group(group, group_tokens<T>(params));
  return {map, batch, head, rows.row, rows.count};
}

// What the steps of one item have in common.
struct ItemFields {
  int32_t batch, kv_head;
  union {
    int32_t head_set;  // in backward
    int32_t buffer;    // in forward: for the first token's results, where keys are split; otherwise -1
  };
  TokenTile own;
};

// Readers fetch a field when they need it, and so hold almost nothing in registers.
struct alignas(16) Step : ItemFields {
  uint32_t flags;
  int32_t head;  // of the queries; the first, where several are packed
  TokenTile other;
  int32_t block_mask;  // its number, where a block-sparse mask hides some of the step's block; otherwise -1
  Interval band;       // the columns that token 0 sees, moving right by one with each token
  float diagonal;      // row 0's, as a column
  union {
    float slope;  // ALiBi's, in the scores' unit
    // The scores' unit in a plain forward kernel, with k's descale. Where that does not fit in a unit, it is
    // left out, and every step counts as masked.
    float unit;
  };
};

template <Tiling T>
REGARD_SM90 const Side& own_side(const Problem& problem) {
  return T.owns_queries() ? problem.queries : problem.keys;
}

template <Tiling T>
REGARD_SM90 const Side& other_side(const Problem& problem) {
  return T.owns_queries() ? problem.keys : problem.queries;
}

template <Tiling T>
REGARD_SM90 Band band_seen(const Problem& problem) {
  return T.owns_queries() ? problem.band : problem.band.mirrored();
}

// An index beyond the side's end gives its last token.
template <Role Of>
REGARD_SM90 const SegmentToken& segment_token(const Params& params, int32_t batch, uint32_t index) {
  const int32_t length = side_of(params.problem, Of).max_length;
  const gpu::Segments& segments = Of == Role::query ? params.visibility.queries : params.visibility.keys;
  return segments.tokens[int64_t{batch} * length + lesser<uint32_t>(index, length - 1)];
}

template <Tiling T>
REGARD_SM90 const SegmentToken& own_token(const Params& params, int32_t batch, uint32_t index) {
  return segment_token<T.owns_queries() ? Role::query : Role::key>(params, batch, index);
}

template <Tiling T>
REGARD_SM90 const SegmentToken& other_token(const Params& params, int32_t batch, uint32_t index) {
  return segment_token<T.owns_queries() ? Role::key : Role::query>(params, batch, index);
}

template <Tiling T>
REGARD_SM90 const gpu::BlockLists& block_lists(const Params& params) {
  return T.owns_queries() ? params.visibility.lists_by_query : params.visibility.lists_by_key;
}

// Those that a kernel can have, so that the code of any other is left out.
template <Tiling T>
struct ExtrasOf {
  uint32_t bits;

  REGARD_SM90 bool has(uint32_t any) const {
    constexpr uint32_t possible = T.extras().bits;
    return (bits & (any & possible)) != 0;
  }
};

// A shuffle makes the compiler keep them at hand, where it would fetch them again before each test.
template <Tiling T>
REGARD_SM90 ExtrasOf<T> extras_of(const Params& params) {
  const uint32_t bits = params.extras.bits;
  return {!T.plain() && T.has_spare_registers() ? uniform(lane() == 0 ? bits : 0) : bits};
}

// Where a consumer warp works in the own tile.
struct Consumer {
  int group;
  int warp;  // in its group

  REGARD_SM90 int first_row() const { return group * group_rows + warp * warp_rows; }
  REGARD_SM90 int row(int half) const { return first_row() + lane_row(half); }
};

// What one of a lane's two rows holds, counted from the own tile's first token and head.
struct OwnRow {
  int32_t token;  // beyond any tile, for the rows that packed heads leave over
  int32_t head;
};

template <Tiling T>
REGARD_SM90 OwnRow own_row(const Params& params, Consumer consumer, int half) {
  if (T.job != Job::forward) return {consumer.row(half), 0};
  const Schedule& schedule = params.schedule;
  const int32_t row = consumer.warp * warp_rows + lane_row(half);
  const int32_t token = row / schedule.packed_heads;
  return {token < schedule.group_tokens ? consumer.group * schedule.group_tokens + token : T.rows(),
          row - token * schedule.packed_heads.value()};
}

// Writes a warp's rows of an item's result straight to global memory. `row_at` gives an `OwnRow`'s address.
template <Tiling T, int Dim, class RowAt>
REGARD_SM90 void store_rows(const Params& params, const Fragment<Dim>& result, const float (&scale)[2],
                            int dim, const Step& step, Consumer consumer, RowAt row_at) {
  unrolled<2>([&](int half) {
    const OwnRow row = own_row<T>(params, consumer, half);
    store_row(result, half, scale[half], row_at(row), row.token < step.own.count ? dim : 0);
  });
}

}  // namespace regard::hopper
