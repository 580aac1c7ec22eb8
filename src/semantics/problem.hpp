// A validated call in one normal form. Everything here is plain data that a GPU kernel can take by value.
#pragma once

#include "base/view.hpp"
#include "semantics/dropout.hpp"
#include "semantics/visibility.hpp"

namespace regard {

// The largest head dims are those of latent attention (MLA).
inline constexpr int32_t largest_head_dim = 576;
inline constexpr int32_t largest_head_dim_v = 512;

// The queries' side of the problem, or the keys'.
struct Side {
  // Rows that a batch entry has room for: the sequence axis, all the packed tokens, or all of its pages.
  int32_t capacity = 0;
  // No sequence is longer than this. It is below `capacity` where a packed call's bias, masks or segments
  // cover fewer tokens, and is 0 for a paged cache with no pages.
  int32_t max_length = 0;
  // The caller's guess at the longest sequence, or else `max_length`. It may only steer the choice of
  // kernels.
  int32_t length_hint = 0;
  // A shared mask or bias is as long as all the packed tokens. The caller probably meant it to be indexed by
  // token, so any sequence that does not start at token 0 is an error.
  bool spanned_by_scores = false;
  IndexView lengths;      // (batch)
  IndexView offsets;      // (batch), and one more. Given exactly where this side is packed.
  IndexView segment_ids;  // (batch, index)
  IndexView positions;    // (batch, index)

  REGARD_INLINE bool packed() const { return offsets.given(); }
  // Whether lengths are known only to the device.
  REGARD_INLINE bool ragged() const { return offsets.given() || lengths.given(); }
};

// With pages, the batch axis of k and v numbers the pages.
struct Paging {
  IndexView table;  // (batch, page)
  int32_t page_size = 0;
  int32_t total_pages = 0;
  int32_t pages_per_sequence = 0;

  REGARD_INLINE bool given() const { return table.given(); }
};

inline constexpr int32_t sparse_block_tokens = REGARD_BLOCK_TOKENS;

// Blocks count within a sequence, as a mask's rows and columns do.
struct BlockSparsity {
  View indices, mask_indices;  // (batch, head, query block, entry)
  View masks;                  // (0, mask, query, key)
  int32_t rows = 0;            // query blocks
  int32_t width = 0;           // entries in a row
  int32_t mask_count = 0;

  REGARD_INLINE bool given() const { return indices.given(); }
};

struct ScoreNode;  // see score_function.hpp

struct ScoreFunction {
  const ScoreNode* nodes = nullptr;  // on the host, for as long as the plan lives
  int32_t size = 0;
  int32_t float_count = 0;
  int32_t integer_count = 0;
  View floats;         // (0, 0, element)
  IndexView integers;  // (element)

  REGARD_INLINE bool given() const { return size > 0; }
};

struct Problem {
  int32_t batch = 0;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t group = 1;  // query heads to a key-value head; at least 1
  int32_t dim = 0;
  int32_t dim_v = 0;

  // A packed tensor has batch stride 0, and a sequence's rows start at its `Span::first_row`.
  View q, k, v;
  View q_descale, k_descale, v_descale;  // (batch, kv head)
  Side queries, keys;
  Paging paging;

  Band band;
  // With this, the diagonal ends at a sequence's last query and key. Otherwise query i's is key i + `shift`.
  bool bottom_right = false;
  // The caller left the diagonal to the default, where padding on one side alone would be a mistake.
  bool needs_padding_on_both_sides = false;
  int32_t shift = 0;

  float scale = 1;
  float softcap = 0;  // 0: none
  // Rows and columns count within a sequence, whether packed or not.
  View mask, bias;
  BlockSparsity blocks;
  View relative_bias;  // (batch, head, `relative_place`)
  ScoreFunction score_function;
  View draft_mask;          // see drafts.hpp
  int32_t most_drafts = 0;  // the rows of draft_mask
  View slopes, sinks;       // (batch, head)
  Dropout dropout;
  bool deterministic = false;
  bool may_round_to_8_bits = false;

  // The type of out. Kernels that widen e4m3 inputs also compute in this type.
  REGARD_INLINE DType result_type() const { return has_e4m3_queries() ? DType::bfloat16 : q.dtype; }
  REGARD_INLINE bool has_e4m3_queries() const { return q.dtype == DType::e4m3; }
  REGARD_INLINE bool has_e4m3_cache() const { return k.dtype == DType::e4m3; }
  REGARD_INLINE bool segmented() const { return queries.segment_ids.given(); }
  REGARD_INLINE bool has_indices() const {
    return queries.ragged() || keys.ragged() || segmented() || blocks.given();
  }
  // Whether a sequence may well have far more keys than queries.
  REGARD_INLINE bool may_have_cache() const {
    return paging.given() || keys.capacity / 2 >= queries.capacity;
  }
  REGARD_INLINE bool uses_positions() const { return band.bounded() || slopes.given(); }
  // The index into relative_bias for a query and a key, which count within their sequence.
  REGARD_INLINE int64_t relative_place(int32_t query, int32_t key) const {
    return int64_t{key} - query + queries.capacity - 1;
  }
  REGARD_INLINE int64_t relative_places() const {
    return greater<int64_t>(int64_t{queries.capacity} + keys.capacity - 1, 0);
  }
  // Whether positions count from the start of a segment's run, so that each id must form one run.
  REGARD_INLINE bool segments_are_runs() const {
    return segmented() && uses_positions() && !queries.positions.given();
  }
};

REGARD_INLINE float descale_of(const View& descale, int32_t batch, int32_t kv_head) {
  return descale.given() ? *descale.at<float>(descale.offset(batch, kv_head)) : 1;
}

enum class Role : uint8_t { query, key };

REGARD_INLINE const Side& side_of(const Problem& problem, Role role) {
  return role == Role::query ? problem.queries : problem.keys;
}

// What forward hands to backward about one query: key j's weight is exp(x - max) / sum, with x a float32.
// `max` need only be near the largest x or the sink, and `sum` includes the sink. A query whose lse is
// -inf has {0, 0}, and its dlse is never used. Unless it is padding, its dout must be finite.
struct RowStats {
  float max = 0;
  float sum = 0;
};

// Rows are numbered as q's are.
struct Outputs {
  View out;
  View lse;         // optional
  View stats;       // optional in forward; columns 0 and 1 hold a RowStats
  View max_scores;  // optional
};

struct Shape {
  int32_t batch = 1;
  int32_t heads = 1;
  int32_t rows = 1;
  int32_t columns = 1;
};

REGARD_INLINE constexpr int64_t count_of(const Shape& shape) {
  return int64_t{shape.batch} * shape.heads * shape.rows * shape.columns;
}

// The coordinates of a shape's nth element.
REGARD_INLINE constexpr Shape coordinates_in(const Shape& shape, int64_t n) {
  const auto next = [&n](int32_t size) {
    const auto index = static_cast<int32_t>(n % size);
    n /= size;
    return index;
  };
  const int32_t column = next(shape.columns);
  const int32_t row = next(shape.rows);
  const int32_t head = next(shape.heads);
  return {static_cast<int32_t>(n), head, row, column};
}

struct Gradients {
  View dout;
  View dlse;                           // optional
  View dq, dk, dv, dbias, dsinks;      // each optional
  View drelative_bias, dscore_floats;  // optional; drelative_bias is summed where its stride is 0
  Shape bias_shape;                    // dbias is summed over the axes of size 1, where its stride is 0
};

// An input's tangent that is absent counts as 0.
struct Tangents {
  View tq, tk, tv, tbias, tsinks;
  View tout, tlse;
};

// All that a call reads and writes.
struct Operands {
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  Tangents tangents;
};

}  // namespace regard
