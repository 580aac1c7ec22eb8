#include <algorithm>
#include <cfloat>
#include <cmath>

#include "semantics/argument.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

constexpr int32_t largest_head_dim = 512;

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(REGARD_INVALID_VALUE, parts...);
}

void require_within(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) reject(name, " is ", value, ", but must be from ", low, " to ", high);
}

void require_not_negative(const char* name, int64_t value) {
  if (value < 0) reject(name, " is ", value, ", but must not be negative");
}

int64_t window_side(const char* name, bool given, int64_t keys) {
  if (!given) return Band::open;
  require_not_negative(name, keys);
  return std::min(keys, Band::open);
}

void take_length_hint(Side& side, const char* name, int64_t hint) {
  require_not_negative(name, hint);
  side.length_hint = hint > 0 && hint < side.max_length ? static_cast<int32_t>(hint) : side.max_length;
}

// Each step may lean on what the steps before it have set.
class ProblemReader {
 public:
  ProblemReader(const regard_problem& given, Purpose purpose, Problem& problem)
      : given_(given), purpose_(purpose), problem_(problem), layout_(token_layout(given.layout)) {}

  void read() {
    read_queries();
    read_keys_and_values();
    read_lengths();
    read_segments();
    read_mask_and_bias();
    read_head_terms();
    read_scaling();
    read_band();
    read_alignment();
    read_dropout();
    take_length_hint(problem_.queries, "max_seqlen_q", given_.max_seqlen_q);
    take_length_hint(problem_.keys, "max_seqlen_kv", given_.max_seqlen_kv);
    problem_.deterministic = given_.deterministic;
  }

 private:
  bool packed() const { return given_.layout == REGARD_THD; }
  bool paged() const { return Argument::given(given_.page_table); }

  Argument indices(const char* name, const regard_tensor& tensor) const {
    const Argument argument(name, tensor, purpose_);
    argument.require_index();
    return argument;
  }

  IndexView indices(const char* name, const regard_tensor& tensor, const Sizes& shape,
                    const char* legend) const {
    const Argument argument = indices(name, tensor);
    argument.require_shape(shape, legend);
    return argument.index_view();
  }

  static int32_t head_dim_of(const Argument& tensor) {
    const int32_t dim = tensor.size(tensor.rank() - 1);
    if (dim < 1 || dim > largest_head_dim)
      tensor.reject_shape("its head dim must be from 1 to ", largest_head_dim);
    return dim;
  }

  void read_queries() {
    const Argument q("q", given_.q, purpose_);
    q.require_float();
    q.require_rank(layout_.rank(), layout_.legend);
    problem_.q = q.view(layout_.axes);
    problem_.batch = q.size(layout_.axes.batch);
    problem_.heads = q.size(layout_.axes.head);
    problem_.dim = head_dim_of(q);
    problem_.queries.capacity = problem_.queries.max_length = q.size(layout_.axes.row);
    if (packed()) {
      const Argument offsets = indices("cu_seqlens_q", given_.cu_seqlens_q);
      if (offsets.rank() != 1 || offsets.size(0) == 0) offsets.reject_shape("must be [batch + 1]");
      problem_.batch = offsets.size(0) - 1;
      problem_.queries.offsets = offsets.index_view();
    } else if (Argument::given(given_.cu_seqlens_q) || Argument::given(given_.cu_seqlens_kv)) {
      reject("cu_seqlens_q and cu_seqlens_kv need the layout thd, but the layout is ", layout_.legend);
    }
  }

  void read_keys_and_values() {
    static constexpr TokenLayout pages = {{.batch = 0, .head = 2, .row = 1, .column = 3},
                                          "[total pages, page size, heads, dim]"};
    const TokenLayout& layout = paged() ? pages : layout_;
    const Argument k("k", given_.k, purpose_);
    const Argument v("v", given_.v, purpose_);
    for (const Argument* tensor : {&k, &v}) {
      tensor->require_type({problem_.q.dtype}, ", as q is");
      tensor->require_rank(layout.rank(), layout.legend);
    }
    const int32_t entries = paged() ? k.size(layout.axes.batch) : problem_.batch;
    const int32_t heads = k.size(layout.axes.head);
    const int32_t rows = k.size(layout.axes.row);
    problem_.dim_v = head_dim_of(v);
    k.require_shape(layout.sizes(entries, heads, rows, problem_.dim), layout.legend);
    v.require_shape(layout.sizes(entries, heads, rows, problem_.dim_v), layout.legend);
    if (heads == 0 ? problem_.heads != 0 : problem_.heads % heads != 0) {
      k.reject_shape("its ", heads, " heads must divide q's ", problem_.heads);
    }
    problem_.kv_heads = heads;
    problem_.group = problem_.heads == 0 ? 1 : problem_.heads / heads;
    problem_.k = k.view(layout.axes);
    problem_.v = v.view(layout.axes);
    problem_.keys.capacity = problem_.keys.max_length = rows;
    if (paged()) read_pages(entries, rows);
  }

  void read_pages(int32_t total_pages, int32_t page_size) {
    if (!Argument::given(given_.seqlens_kv)) reject("page_table needs seqlens_kv, which is not given");
    if (Argument::given(given_.cu_seqlens_kv)) {
      reject("cu_seqlens_kv is given, but with page_table the keys' lengths come from seqlens_kv alone");
    }
    const Argument table = indices("page_table", given_.page_table);
    table.require_rank(2, "[batch, pages]");
    table.require_shape({problem_.batch, table.size(1)}, "[batch, pages]");
    const int64_t capacity = int64_t{table.size(1)} * page_size;
    if (capacity > INT32_MAX)
      table.reject_shape("a row's pages of ", page_size, " must hold less than 2^31 keys");
    problem_.paging = {table.index_view(), page_size, total_pages};
    problem_.keys.capacity = static_cast<int32_t>(capacity);
    problem_.keys.max_length = total_pages > 0 ? problem_.keys.capacity : 0;
  }

  void read_lengths() {
    if (packed() && !paged()) {
      problem_.keys.offsets =
          indices("cu_seqlens_kv", given_.cu_seqlens_kv, {problem_.batch + 1}, "[batch + 1]");
    }
    if (Argument::given(given_.seqlens_q)) {
      problem_.queries.lengths = indices("seqlens_q", given_.seqlens_q, {problem_.batch}, "[batch]");
    }
    if (Argument::given(given_.seqlens_kv)) {
      problem_.keys.lengths = indices("seqlens_kv", given_.seqlens_kv, {problem_.batch}, "[batch]");
    }
  }

  // Whether an axis of this size can run along a side. In a packed call any can, and it limits the lengths.
  bool covers(Side& side, int32_t size) const {
    side.max_length = std::min(side.max_length, size);
    return packed() || size == side.capacity;
  }

  IndexView per_token(const char* name, const regard_tensor& tensor, Side& side) const {
    const Argument argument = indices(name, tensor);
    argument.require_rank(2, "[batch, sequence]");
    const int32_t tokens = covers(side, argument.size(1)) ? argument.size(1) : side.capacity;
    argument.require_shape({problem_.batch, tokens}, "[batch, sequence]");
    return argument.index_view();
  }

  // Any one of the four asks for its partner, and positions ask for ids.
  void read_segments() {
    const bool positions = Argument::given(given_.segment_pos_q) || Argument::given(given_.segment_pos_kv);
    if (positions || Argument::given(given_.segment_ids_q) || Argument::given(given_.segment_ids_kv)) {
      problem_.queries.segment_ids = per_token("segment_ids_q", given_.segment_ids_q, problem_.queries);
      problem_.keys.segment_ids = per_token("segment_ids_kv", given_.segment_ids_kv, problem_.keys);
    }
    if (positions) {
      problem_.queries.positions = per_token("segment_pos_q", given_.segment_pos_q, problem_.queries);
      problem_.keys.positions = per_token("segment_pos_kv", given_.segment_pos_kv, problem_.keys);
    }
  }

  View per_score(const Argument& argument) {
    const Axes axes = broadcast_axes(argument.rank());
    const auto repeats = [&](int axis) { return argument.size(axis) == 1; };
    const bool fits = (repeats(axes.batch) || argument.size(axes.batch) == problem_.batch) &&
                      (repeats(axes.head) || argument.size(axes.head) == problem_.heads) &&
                      (repeats(axes.row) || covers(problem_.queries, argument.size(axes.row))) &&
                      (repeats(axes.column) || covers(problem_.keys, argument.size(axes.column)));
    if (!fits) {
      const Sizes scores{problem_.batch, problem_.heads, problem_.queries.capacity, problem_.keys.capacity};
      argument.reject_shape("must broadcast to ", scores, ", that is [batch, heads, queries, keys]");
    }
    return argument.view(axes);
  }

  void read_mask_and_bias() {
    if (Argument::given(given_.mask)) {
      const Argument mask("mask", given_.mask, purpose_);
      mask.require_type({DType::boolean}, "; an additive mask is a bias");
      problem_.mask = per_score(mask);
    }
    if (Argument::given(given_.bias)) {
      const Argument bias("bias", given_.bias, purpose_);
      if (bias.dtype() != DType::float32) {
        const bool narrow = problem_.q.dtype != DType::float32;
        bias.require_type({problem_.q.dtype}, narrow ? ", as q is, or float32" : ", as q is");
      }
      problem_.bias = per_score(bias);
    }
  }

  void read_head_terms() {
    if (Argument::given(given_.alibi_slopes)) {
      const Argument slopes("alibi_slopes", given_.alibi_slopes, purpose_);
      slopes.require_float();
      const Sizes shape = slopes.rank() == 2 ? Sizes{problem_.batch, problem_.heads} : Sizes{problem_.heads};
      slopes.require_shape(shape, "[heads] or [batch, heads]");
      problem_.slopes = slopes.view({.batch = slopes.rank() - 2, .head = slopes.rank() - 1});
    }
    if (Argument::given(given_.sinks)) {
      const Argument sinks("sinks", given_.sinks, purpose_);
      sinks.require_float();
      sinks.require_shape({problem_.heads}, "[heads]");
      problem_.sinks = sinks.view({.head = 0});
    }
  }

  void read_scaling() {
    const double scale = given_.has_scale ? given_.scale : 1 / std::sqrt(problem_.dim);
    if (!(std::abs(scale) <= FLT_MAX)) reject("scale is ", scale, ", but must be finite in float32");
    problem_.scale = static_cast<float>(scale);
    if (!given_.has_softcap) return;
    if (!(given_.softcap >= FLT_MIN && given_.softcap <= FLT_MAX)) {
      reject("softcap is ", given_.softcap, ", but must be positive and finite in float32");
    }
    problem_.softcap = static_cast<float>(given_.softcap);
  }

  void read_band() {
    problem_.band.left = window_side("the window's left side", given_.has_window_left, given_.window_left);
    problem_.band.right =
        window_side("the window's right side", given_.has_window_right, given_.window_right);
    if (given_.causal) problem_.band.right = 0;
  }

  // Bottom right would hide every key from the first rows of such a batch, and nobody would notice.
  bool looks_right_padded() const {
    const bool dense = !packed() && !paged() && !problem_.segmented();
    const bool square = problem_.queries.capacity == problem_.keys.capacity && problem_.keys.capacity > 1;
    return dense && square && problem_.uses_positions() && problem_.keys.lengths.given() &&
           !problem_.queries.lengths.given();
  }

  void read_alignment() {
    const regard_align align = given_.align;
    if (align < REGARD_ALIGN_DEFAULT || align > REGARD_ALIGN_SHIFT) {
      reject("align is ", align, ", but must be one of regard_align's");
    }
    if (align == REGARD_ALIGN_DEFAULT && looks_right_padded()) {
      reject("align is not given, and seqlens_kv comes without seqlens_q for ", problem_.keys.capacity,
             " queries and as many keys: for a right-padded batch give seqlens_q or align top_left, ",
             "and for queries that end with the keys give align bottom_right");
    }
    require_within("shift", given_.shift, -INT32_MAX, INT32_MAX);
    if (given_.shift != 0 && (align != REGARD_ALIGN_SHIFT || problem_.queries.positions.given())) {
      reject("shift is ", given_.shift, ", but must be 0 without REGARD_ALIGN_SHIFT, and with segment_pos_q");
    }
    problem_.bottom_right = align == REGARD_ALIGN_DEFAULT || align == REGARD_ALIGN_BOTTOM_RIGHT;
    problem_.shift = static_cast<int32_t>(given_.shift);
  }

  void read_dropout() {
    if (!(given_.dropout_p >= 0 && given_.dropout_p <= 1)) {
      reject("dropout_p is ", given_.dropout_p, ", but must be from 0 to 1");
    }
    Dropout& dropout = problem_.dropout;
    dropout.set_probability(given_.dropout_p);
    dropout.seed = given_.dropout_seed;
    dropout.offset = given_.dropout_offset;
    if (Argument::given(given_.rng_state)) {
      const Argument state("rng_state", given_.rng_state, purpose_);
      state.require_type({DType::int64});
      state.require_shape({2}, "a seed and an offset");
      dropout.state = state.index_view();
    }
    const auto origin = [&](int axis) {
      require_within("dropout_origin", given_.dropout_origin[axis], 0, INT32_MAX);
      return static_cast<uint32_t>(given_.dropout_origin[axis]);
    };
    dropout.origin_batch = origin(0);
    dropout.origin_head = origin(1);
    dropout.origin_query = origin(2);
    dropout.origin_key = origin(3);
  }

  const regard_problem& given_;
  Purpose purpose_;
  Problem& problem_;
  const TokenLayout& layout_;
};

}  // namespace

regard_device validate_device(regard_device device) {
  if (device.type < REGARD_DEVICE_CPU || device.type > REGARD_DEVICE_HIP) {
    reject("device.type is ", device.type, ", but must be one of regard_device_type's");
  }
  require_within("device.index", device.index, 0, device.type == REGARD_DEVICE_CPU ? 0 : INT32_MAX);
  return device;
}

Problem validate_problem(const regard_problem& given, Purpose purpose) {
  Problem problem;
  ProblemReader(given, purpose, problem).read();
  return problem;
}

}  // namespace regard
