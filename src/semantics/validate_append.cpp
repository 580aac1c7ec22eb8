// Validates a regard_append_call into an `Append`.
#include <algorithm>
#include <array>

#include "semantics/append.hpp"
#include "semantics/given_tensor.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

constexpr int64_t any_size = -1;

// Batch, heads, tokens and dim.
using Extents = std::array<int64_t, 4>;

class AppendReader {
 public:
  explicit AppendReader(const regard_append_call& given) : given_(given) {}

  Append read() {
    validate_layout(given_.layout);
    for (const AppendTensor& row : append_tensors) require_type_or_nothing(row.name, given_.*row.field);
    check_companions();
    read_sequences();
    if (gives("cos")) read_angles();
    append_.k = cached("k", "k_cache", "k_descale", any_size);
    if (gives("v")) append_.v = cached("v", "v_cache", "v_descale", append_.k.tokens);
    if (gives("q")) read_queries();
    append_.k.pairs = append_.q.pairs = pairs_;
    if (2 * int64_t{pairs_} > append_.k.dim)
      tensor("cos").reject_shape("its pairs must fit in k's ", append_.k.dim, " columns");
    read_places();
    return append_;
  }

 private:
  static const AppendTensor& row_of(std::string_view name) {
    return *std::ranges::find(append_tensors, name, &AppendTensor::name);
  }

  bool gives(std::string_view name) const { return is_given(given_.*row_of(name).field); }
  bool packed() const { return given_.layout == REGARD_THD; }
  bool paged() const { return gives("page_table") || gives("slots"); }

  GivenTensor tensor(std::string_view name) const {
    const regard_tensor& given = given_.*row_of(name).field;
    const GivenTensor checked(row_of(name).name, given, row_of(name).written);
    require_data(name, given);
    return checked;
  }

  void check_companions() const {
    const auto needs = [&](std::string_view name, std::string_view other) {
      if (gives(name) && !gives(other)) reject(name, " needs ", other, ", which is not given");
    };
    for (const auto& [one, other] : {std::pair{"v", "v_cache"}, {"cos", "sin"}, {"q", "q_out"}}) {
      needs(one, other);
      needs(other, one);
    }
    needs("v_descale", "v_cache");
    needs("q", "cos");
    needs("positions", "cos");
    needs("page_table", "seqlens_kv");
    needs("new_seqlens_kv", "seqlens_kv");
    if (gives("seqlens_kv") == gives("slots"))
      reject("one of seqlens_kv and slots must be given, and not both");
    if (gives("slots")) needs("cos", "positions");
    if (gives("cu_seqlens") && !packed()) reject("cu_seqlens needs the layout thd");
  }

  static void require_shape(const GivenTensor& tensor, Sizes expected, std::string_view legend) {
    if (tensor.rank() != expected.rank)
      tensor.reject_shape("must have ", expected.rank, expected.rank == 1 ? " axis, " : " axes, ", legend);
    for (int axis = 0; axis < expected.rank; ++axis) {
      if (expected.size[axis] == any_size) expected.size[axis] = tensor.size(axis);
    }
    if (tensor.shape() != expected) tensor.reject_shape("must be ", expected, ", that is ", legend);
  }

  // Checks the tensor's shape against `sizes`, put in the order of `layout`, and says where each axis lies.
  static ViewAxes axes_for(const GivenTensor& tensor, std::string_view layout, const Extents& sizes) {
    Sizes expected;
    for (const char axis : layout)
      expected.size[expected.rank++] = sizes[std::string_view("bhsd").find(axis == 't' ? 's' : axis)];
    require_shape(tensor, expected, layout);
    const auto place = [&](const char* letters) { return static_cast<int>(layout.find_first_of(letters)); };
    return {place("b"), place("h"), place("st"), place("d")};
  }

  IndexView indices(std::string_view name, const Sizes& shape, std::string_view legend) const {
    if (!gives(name)) return {};
    const GivenTensor given = tensor(name);
    given.require_type({DType::int32, DType::int64});
    require_shape(given, shape, legend);
    return given.index_view();
  }

  void read_sequences() {
    const GivenTensor k = tensor("k");
    const Shape shape = k.shape(axes_for(k, layout(), {any_size, any_size, any_size, any_size}));
    append_.batch = packed() ? shape.rows : shape.batch;
    append_.offsets = indices("cu_seqlens", {1, {any_size}}, "[batch + 1]");
    if (!append_.offsets.given()) return;
    append_.batch = tensor("cu_seqlens").size(0) - 1;
    if (append_.batch < 0) tensor("cu_seqlens").reject_shape("must be [batch + 1]");
  }

  std::string_view layout() const { return layout_names[given_.layout]; }

  // Where each packed token is a sequence, the tokens are the batch.
  std::string_view token_axes() const { return packed() && !append_.offsets.given() ? "bhd" : layout(); }

  Transfer source(std::string_view name, int64_t heads, int64_t tokens, int64_t dim) const {
    const GivenTensor from = tensor(name);
    from.require_type({DType::float32, DType::float16, DType::bfloat16});
    from.require_type({static_cast<DType>(given_.k.dtype)}, ", as k is");
    const ViewAxes axes = axes_for(from, token_axes(), {append_.batch, heads, tokens, dim});
    const Shape shape = from.shape(axes);
    return {.from = from.view(axes), .tokens = shape.rows, .heads = shape.heads, .dim = shape.columns};
  }

  // For k, which sets the number of tokens and the cache's shape, and then for v, which must agree.
  Transfer cached(std::string_view name, std::string_view cache_name, std::string_view descale_name,
                  int64_t tokens) {
    const bool is_first = tokens == any_size;
    Transfer transfer = source(name, is_first ? any_size : append_.k.heads, tokens, any_size);
    const GivenTensor cache = tensor(cache_name);
    if (cache.dtype() != DType::e4m3)
      cache.require_type({transfer.from.dtype}, ", as k is, or float8_e4m3fn");
    const Extents sizes{!is_first ? cache_.batch
                        : paged() ? any_size
                                  : append_.batch,
                        transfer.heads, is_first ? any_size : cache_.rows, transfer.dim};
    const ViewAxes axes = axes_for(cache, paged() || packed() ? "bshd" : layout(), sizes);
    cache_ = cache.shape(axes);
    transfer.to = cache.view(axes);
    if (!gives(descale_name)) return transfer;
    if (cache.dtype() != DType::e4m3)
      reject(descale_name, " is given, but is only for a cache in ", name_of(DType::e4m3));
    transfer.descale = descale(tensor(descale_name), transfer.heads);
    return transfer;
  }

  View descale(const GivenTensor& given, int32_t heads) const {
    given.require_type({DType::float32});
    const ViewAxes axes{given.rank() - 2, given.rank() - 1, -1, -1};
    const auto fits = [&](int axis, int32_t size) {
      return given.size(axis) == 1 || given.size(axis) == size;
    };
    if (given.rank() > 2 || !fits(axes.batch, append_.batch) || !fits(axes.head, heads))
      given.reject_shape("must broadcast to ", Sizes{2, {append_.batch, heads}},
                         ", that is [batch, kv heads]");
    return given.view(axes);
  }

  void read_angles() {
    const GivenTensor cos = tensor("cos");
    const auto view = [&](const GivenTensor& table, const Sizes& shape) {
      table.require_type({DType::float32, DType::float16, DType::bfloat16});
      require_shape(table, shape, "[positions, pairs]");
      return table.view({-1, -1, 0, 1});
    };
    append_.cos = view(cos, {2, {any_size, any_size}});
    append_.sin = view(tensor("sin"), cos.shape());
    append_.angles = cos.size(0);
    pairs_ = cos.size(1);
    append_.interleaved = given_.interleaved;
    append_.q_at_first_position = given_.q_at_first_position;
  }

  void read_queries() {
    Transfer& q = append_.q = source("q", any_size, packed() ? append_.k.tokens : any_size, append_.k.dim);
    q.to = source("q_out", q.heads, q.tokens, q.dim).from;
  }

  void read_places() {
    const Sizes batch{1, {append_.batch}};
    append_.lengths = indices("seqlens_kv", batch, "[batch]");
    append_.new_lengths = indices("new_seqlens_kv", batch, "[batch]");
    append_.positions = indices("positions", batch, "[batch]");
    append_.paging = {indices("page_table", {2, {append_.batch, any_size}}, "[batch, pages]"), cache_.rows,
                      cache_.batch};
    const int64_t pages = append_.paging.given() ? tensor("page_table").size(1) : 1;
    append_.capacity = lesser<int64_t>(pages * cache_.rows, INT32_MAX);
    if (!append_.offsets.given() && append_.lengths.given() && append_.k.tokens > append_.capacity)
      tensor("k").reject_shape("the cache holds only ", append_.capacity, " tokens of each sequence");

    if (!packed()) {
      append_.slots = indices("slots", {2, {append_.batch, append_.k.tokens}}, "[batch, tokens]");
      return;
    }
    IndexView& slots = append_.slots = indices("slots", {1, {tensor("k").size(0)}}, "[tokens]");
    // Slots are read by (batch, token), and with offsets the one axis counts tokens.
    if (append_.offsets.given()) std::swap(slots.outer_stride, slots.inner_stride);
  }

  const regard_append_call& given_;
  Append append_;
  Shape cache_;
  int32_t pairs_ = 0;
};

}  // namespace

Append validate_append(const regard_append_call& given) { return AppendReader(given).read(); }

}  // namespace regard
