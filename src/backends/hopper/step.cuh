// The scheduler's message to every other warp of a block: which own tile meets which other tile next.
#pragma once

#include "arch/cuda/sm90/fragment.cuh"
#include "arch/cuda/sm90/tma.cuh"
#include "backends/hopper/params.hpp"
#include "backends/hopper/tiling.hpp"

namespace regard::hopper {

using namespace sm90;  // NOLINT(google-build-using-namespace): it is the language that these kernels are in

// The part of a step that decides control flow, in one register.
struct StepFlags {
  static constexpr uint32_t first_bit = 1;  // the first step of its item
  static constexpr uint32_t last_bit = 2;
  static constexpr uint32_t stop_bit = 4;  // not a real step: the block's work is done
  REGARD_SM90 static constexpr uint32_t visible_bit(int group) { return 0x100U << group; }
  REGARD_SM90 static constexpr uint32_t masked_bit(int group) { return 0x10000U << group; }

  uint32_t bits;

  REGARD_SM90 bool first() const { return (bits & first_bit) != 0; }
  REGARD_SM90 bool last() const { return (bits & last_bit) != 0; }
  REGARD_SM90 bool stop() const { return (bits & stop_bit) != 0; }
  // `visible`: some of the warpgroup's rows see some of the tile. `masked`: its scores need masking too.
  REGARD_SM90 bool visible(int group) const { return (bits & visible_bit(group)) != 0; }
  REGARD_SM90 bool masked(int group) const { return (bits & masked_bit(group)) != 0; }
  REGARD_SM90 bool any_group_sees_all() const { return (bits & ~(bits >> 8) & 0xFF00U) != 0; }
};

// A run of one sequence's tokens.
struct TokenTile {
  int32_t begin;  // the first token's index in its sequence
  int32_t row;    // its row in the tensor
  int32_t count;  // how many of the tile's tokens exist

  // One warpgroup's rows of an own tile.
  REGARD_SM90 TokenTile of_group(int group, int tokens = group_rows) const {
    const int32_t before = lesser(group * tokens, count);
    return {begin + before, row + before, lesser(count - before, tokens)};
  }
};

template <Tiling T>
inline constexpr bool takes_drafts = T.general() && T.job == Job::forward;

// Whether k's descale is folded into the softmax scale, where it costs nothing; see `Step::unit`.
template <Tiling T>
inline constexpr bool descales_by_unit = T.plain() && T.job == Job::forward;

// The tokens in one warpgroup's 64 rows, which are fewer than 64 where heads are packed.
template <Tiling T>
REGARD_SM90 int32_t group_tokens(const Params& params) {
  return T.job == Job::forward ? params.schedule.group_tokens : group_rows;
}

// The TMA box of one warpgroup's rows of an own tile.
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
    int32_t buffer;    // in forward: the first token's split-KV buffer, or -1 if keys are not split
  };
  TokenTile own;
};

// One step, in shared memory. Readers fetch each field only when they need it, which saves registers.
struct alignas(16) Step : ItemFields {
  uint32_t flags;
  int32_t head;  // the query head; where heads are packed, the first of them
  TokenTile other;
  int32_t block_mask;  // the index of a partial block's mask under a block-sparse mask; otherwise -1
  Interval band;       // the columns that own token 0 sees; token n sees these moved right by n
  float diagonal;      // the column in which row 0 meets the diagonal, for ALiBi
  union {
    float slope;  // ALiBi's slope, divided by `ScoreUnits::last`
    // In a plain forward kernel: the softmax scale times k's descale. A descale that is not positive or is
    // extreme is left out. Every step then counts as masked, and the masked path multiplies by the descale.
    float unit;
  };
};

// The causal mask and the window, as seen from the own side.
template <Tiling T>
REGARD_SM90 Band band_seen(const Problem& problem) {
  return T.owns_queries() ? problem.band : problem.band.mirrored();
}

// A token's segment, position and visible interval. An index past the end gives the last token's.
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

// The row of its block of a block-sparse mask at which an own tile starts.
template <Tiling T>
REGARD_SM90 int row_in_block(TokenTile own) {
  return T.rows() < sparse_block_tokens ? own.begin % sparse_block_tokens : 0;
}

// A launch's extras. `has` is false at compile time for any that `T` lacks, so their code is left out.
template <Tiling T>
struct ExtrasOf {
  uint32_t bits;

  REGARD_SM90 bool has(uint32_t any) const {
    constexpr uint32_t possible = T.extras().bits;
    return (bits & (any & possible)) != 0;
  }
};

// The shuffle makes the compiler keep the bits in a register. It would otherwise reload them for each test.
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

// The token and head in one of a lane's two rows, counted from the own tile's first token and head.
struct OwnRow {
  int32_t token;  // past the tile's end, for the spare rows that packing leaves unused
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
