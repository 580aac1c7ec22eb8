// Reads a call's sizes from q, k and v, and checks each tensor's type and shape against the table.
#include <algorithm>

#include "semantics/given_tensor.hpp"
#include "semantics/validate.hpp"
#include "semantics/views.hpp"

namespace regard {
namespace {

// The letters of the axes that a paged k or v has in place of `b` and `j`.
constexpr char total_pages = 'P';
constexpr char page_size = 'S';

// What messages call each axis.
struct AxisName {
  char letter;
  const char* words;
};
constexpr AxisName axis_names[] = {{'b', "batch"},
                                   {'o', "batch + 1"},
                                   {'h', "heads"},
                                   {'g', "kv heads"},
                                   {'i', "queries"},
                                   {'j', "keys"},
                                   {'d', "dim"},
                                   {'e', "dim"},
                                   {'p', "pages"},
                                   {'2', "2"},
                                   {total_pages, "total pages"},
                                   {page_size, "page size"},
                                   {'m', "drafts"},
                                   {'n', "drafts"},
                                   {'t', "queries + keys - 1"},
                                   {'r', "query blocks"},
                                   {'w', "entries"},
                                   {'c', "masks"},
                                   {'y', "queries"},
                                   {'z', "keys"},
                                   {'f', "elements"},
                                   {'l', "elements"}};

constexpr bool has_name(char axis) { return std::ranges::count(axis_names, axis, &AxisName::letter) == 1; }
static_assert(std::ranges::all_of(arguments, [](const Argument& row) {
  return std::ranges::all_of(row.axes, has_name);
}));

class TensorReader {
 public:
  TensorReader(const Description& given, Operands& operands)
      : description_(given), given_(given.problem), operands_(operands), problem_(operands.problem) {}

  void read() {
    validate_layout(given_.layout);
    validate_presence(description_);
    read_query_sizes();
    read_key_sizes();
    if (is_given(given_.draft_mask)) read_draft_size();
    if (is_given(given_.block_indices)) read_block_sizes();
    if (is_given(given_.score_floats))
      problem_.score_function.float_count = measure("score_floats").size('f');
    if (is_given(given_.score_integers))
      problem_.score_function.integer_count = measure("score_integers").size('l');
    for (const Argument& argument : arguments) {
      if (argument.kind == Kind::tensor && description_.gives(argument)) read_tensor(argument);
    }
  }

 private:
  bool packed() const { return given_.layout == REGARD_THD; }
  bool paged() const { return is_given(given_.page_table); }

  GivenTensor tensor_of(const Argument& argument) const {
    return {argument.name, description_.tensor(argument), is_written(argument, description_.operation)};
  }

  // ---- Axes ----

  // The letter of each axis that a tensor of this rank has, in this call's layout.
  std::string axes_of(const Argument& primal, int rank) const {
    std::string axes(primal.axes);
    const auto without_batch = [&] { return axes.substr(1); };
    switch (primal.form) {
      case Form::tokens:
        if (paged() && axes[1] == 'j') return {total_pages, page_size, axes[2], axes[3]};
        if (given_.layout == REGARD_BHSD) std::swap(axes[1], axes[2]);
        if (given_.layout == REGARD_SBHD) std::swap(axes[0], axes[1]);
        return packed() ? without_batch() : axes;
      case Form::rows:
        return packed() ? without_batch() : axes;
      case Form::optional_batch:
        return rank < std::ssize(axes) ? without_batch() : axes;
      case Form::broadcast:
        return axes.substr(axes.size() - lesser<size_t>(rank, axes.size()));
      default:
        return axes;
    }
  }

  Sizes sizes_of(std::string_view axes) const {
    Sizes sizes;
    for (const char axis : axes) {
      sizes.size[sizes.rank++] = axis == total_pages ? problem_.paging.total_pages
                                 : axis == page_size ? problem_.paging.page_size
                                                     : size_of_axis(axis, problem_);
    }
    return sizes;
  }

  // The axes in words, for a message.
  std::string legend(std::string_view axes) const {
    const bool has_tokens = axes.find_first_of("de") != std::string_view::npos;
    const auto word = [&](char axis) {
      if (has_tokens && (axis == 'i' || axis == 'j')) return packed() ? "tokens" : "sequence";
      return std::ranges::find(axis_names, axis, &AxisName::letter)->words;
    };
    return sentence('[', joined(axes, ", ", word), ']');
  }

  // ---- The call's sizes ----

  // A tensor that the call's sizes are read from, with the letters of its axes.
  struct Measured {
    GivenTensor tensor;
    std::string axes;

    int32_t size(char axis) const { return tensor.size(static_cast<int>(axes.find(axis))); }

    int32_t head_dim(char axis) const {
      const int32_t largest = axis == 'd' ? largest_head_dim : largest_head_dim_v;
      if (size(axis) < 1 || size(axis) > largest)
        tensor.reject_shape("its head dim must be from 1 to ", largest);
      return size(axis);
    }
  };

  Measured measure(std::string_view name) const {
    const Argument& argument = argument_named(name);
    Measured measured{tensor_of(argument), axes_of(argument, REGARD_MAX_RANK)};
    check_type(argument, measured.tensor);
    if (measured.tensor.rank() != std::ssize(measured.axes))
      measured.tensor.reject_shape("must be ", legend(measured.axes));
    return measured;
  }

  void read_query_sizes() {
    const Measured q = measure("q");
    problem_.q.dtype = q.tensor.dtype();
    problem_.batch = q.size('b');
    problem_.heads = q.size('h');
    problem_.dim = q.head_dim('d');
    problem_.queries.capacity = problem_.queries.max_length = q.size('i');
    if (!packed()) return;
    const Measured offsets = measure("cu_seqlens_q");
    if (offsets.size('o') == 0) offsets.tensor.reject_shape("must be ", legend(offsets.axes));
    problem_.batch = offsets.size('o') - 1;
  }

  void read_key_sizes() {
    const Measured k = measure("k");
    problem_.k.dtype = k.tensor.dtype();
    const int32_t heads = k.size('g');
    if (heads == 0 ? problem_.heads != 0 : problem_.heads % heads != 0)
      k.tensor.reject_shape("its ", heads, " heads must divide q's ", problem_.heads);
    problem_.kv_heads = heads;
    problem_.group = problem_.heads == 0 ? 1 : problem_.heads / heads;
    problem_.dim_v = measure("v").head_dim('e');
    problem_.keys.capacity = problem_.keys.max_length = k.size('j');
    if (!paged()) return;

    const Measured table = measure("page_table");
    problem_.paging = {{}, k.size(page_size), k.size(total_pages), table.size('p')};
    const int64_t capacity = int64_t{table.size('p')} * k.size(page_size);
    if (capacity > INT32_MAX)
      table.tensor.reject_shape("a row's pages of ", k.size(page_size), " must hold less than 2^31 keys");
    problem_.keys.capacity = static_cast<int32_t>(capacity);
    problem_.keys.max_length = k.size(total_pages) > 0 ? problem_.keys.capacity : 0;
  }

  void read_draft_size() {
    const GivenTensor mask = tensor_of(argument_named("draft_mask"));
    if (mask.rank() > 0) problem_.most_drafts = mask.size(mask.rank() - 1);
  }

  // Only the batch and the heads of the lists broadcast. In a packed call their rows limit the sequences.
  void read_block_sizes() {
    const Measured lists = measure("block_indices");
    BlockSparsity& blocks = problem_.blocks;
    Side& queries = problem_.queries;
    blocks.rows = lists.size('r');
    blocks.width = lists.size('w');
    if (packed()) {
      const int64_t covered = int64_t{blocks.rows} * sparse_block_tokens;
      queries.max_length = static_cast<int32_t>(lesser<int64_t>(queries.max_length, covered));
    } else if (const int32_t rows = ceil_div(queries.capacity, sparse_block_tokens); blocks.rows != rows) {
      lists.tensor.reject_shape("must have ", rows, " rows, one for each ", sparse_block_tokens, " of the ",
                                queries.capacity, " queries");
    }
    if (!is_given(given_.block_masks)) return;
    blocks.mask_count = measure("block_masks").size('c');
    if (const GivenTensor masks = measure("block_mask_indices").tensor; masks.shape() != lists.tensor.shape())
      masks.reject_shape("must be ", lists.tensor.shape(), ", as block_indices is");
  }

  // ---- Each tensor against its row of the table ----

  void read_tensor(const Argument& argument) {
    const Argument& primal = primal_of(argument);
    const GivenTensor tensor = tensor_of(argument);
    const std::string axes = axes_of(primal, tensor.rank());
    if (&primal != &argument && primal.holder == Holder::problem) {
      check_like(tensor, tensor_of(primal), argument.holder == Holder::tangents ? "tangent" : "gradient");
    } else {
      check_type(primal, tensor);
      check_shape(primal, tensor, axes);
    }

    if (has_index_view(argument)) {
      view_of<IndexView>(argument, operands_) = tensor.index_view();
      return;
    }
    const auto find = [&](std::initializer_list<char> roles) {
      return static_cast<int>(axes.find_first_of(roles.begin(), 0, roles.size()));
    };
    const RowAndColumn names(primal.axes);
    const ViewAxes places{find({'b', total_pages}), find({'h', 'g', 'c'}), find({names.row, page_size}),
                          find({names.column})};
    view_of(argument, operands_) = tensor.view(places);
    if (argument.name == "dbias") operands_.gradients.bias_shape = tensor.shape(places);
    // An empty gradient counts as absent. Back ends can then take any axis of stride 0 to have one element.
    if (argument.name == "drelative_bias" && count_of(tensor.shape(places)) == 0)
      view_of(argument, operands_) = {};
  }

  static void check_like(const GivenTensor& derivative, const GivenTensor& input, const char* kind) {
    if (derivative.dtype() != input.dtype())
      derivative.require_type({input.dtype()},
                              sentence(", the type of what it is the ", kind, " of").c_str());
    if (derivative.shape() != input.shape())
      derivative.reject_shape("must be ", input.shape(), ", the shape of what it is the ", kind, " of");
  }

  void check_type(const Argument& primal, const GivenTensor& tensor) const {
    const DType q = problem_.result_type();
    const char* why = problem_.has_e4m3_queries() ? ", as q is float8_e4m3fn" : ", as q is";
    switch (primal.types) {
      case Types::floats:
        if (primal.name == "q")
          return tensor.require_type({DType::float32, DType::float16, DType::bfloat16, DType::e4m3});
        return tensor.require_type({DType::float32, DType::float16, DType::bfloat16});
      case Types::as_q:
        return tensor.require_type({q}, why);
      case Types::as_q_or_e4m3:
        if (tensor.dtype() == DType::e4m3) return;
        if (problem_.has_e4m3_queries()) return tensor.require_type({DType::e4m3}, ", as q is");
        return tensor.require_type({q}, ", as q is, or float8_e4m3fn");
      case Types::as_k:
        return tensor.require_type({problem_.k.dtype},
                                   problem_.k.dtype == problem_.q.dtype ? ", as q is" : ", as k is");
      case Types::as_q_or_float32:
        if (tensor.dtype() == DType::float32) return;
        if (problem_.has_e4m3_queries()) return tensor.require_type({q, DType::float32}, why);
        return tensor.require_type({q}, q == DType::float32 ? ", as q is" : ", as q is, or float32");
      case Types::float32:
        return tensor.require_type({DType::float32});
      case Types::indices:
        return tensor.require_type({DType::int32, DType::int64});
      case Types::int64:
        return tensor.require_type({DType::int64});
      case Types::boolean:
        return tensor.require_type({DType::boolean},
                                   ": convert one of 0s and 1s, and give one to be added as bias");
    }
  }

  // In a packed call a mask, a bias or segment ids may have any length, which then limits every sequence's.
  void check_shape(const Argument& primal, const GivenTensor& tensor, const std::string& axes) {
    const bool broadcasts = primal.form == Form::broadcast;
    const bool within_sequences = packed() && primal.form != Form::tokens && primal.form != Form::rows;
    Sizes expected = sizes_of(axes);
    for (int place = 0; place < lesser(expected.rank, tensor.rank()); ++place) {
      const int32_t size = tensor.size(place);
      if (broadcasts && size == 1) {
        expected.size[place] = 1;
      } else if (within_sequences && (axes[place] == 'i' || axes[place] == 'j')) {
        Side& side = axes[place] == 'i' ? problem_.queries : problem_.keys;
        side.max_length = lesser(side.max_length, size);
        expected.size[place] = size;
      }
    }
    if (tensor.shape() != expected) {
      if (broadcasts)
        tensor.reject_shape("must broadcast to ", sizes_of(primal.axes), ", that is ", legend(primal.axes));
      if (primal.form == Form::optional_batch)
        tensor.reject_shape("must be ", expected, ", that is ", legend(primal.axes.substr(1)), " or ",
                            legend(primal.axes));
      tensor.reject_shape("must be ", expected, ", that is ", legend(axes));
    }
    if (broadcasts && packed()) note_packed_reading({tensor, axes});
  }

  // Notes a mask or a bias that all sequences share and that is as long as all the packed tokens. Whether
  // that is an error depends on the offsets; see Side::spanned_by_scores.
  void note_packed_reading(const Measured& scores) {
    const auto spans = [&](char axis, const Side& side) {
      return scores.size(axis) > 1 && scores.size(axis) == side.capacity;
    };
    const bool queries = spans('i', problem_.queries);
    const bool keys = spans('j', problem_.keys) && !paged();
    if (scores.size('b') != 1 || !(queries || scores.size('i') == 1) ||
        !(keys || paged() || scores.size('j') == 1))
      return;
    problem_.queries.spanned_by_scores |= queries;
    problem_.keys.spanned_by_scores |= keys;
  }

  const Description& description_;
  const regard_problem& given_;
  Operands& operands_;
  Problem& problem_;
};

}  // namespace

void validate_layout(regard_layout layout) {
  if (layout < REGARD_BSHD || layout > REGARD_THD)
    reject("layout is ", layout, ", but must be one of regard_layout's");
}

void require_data(std::string_view name, const regard_tensor& tensor) {
  if (tensor.data == nullptr && std::count(tensor.shape, tensor.shape + tensor.rank, 0) == 0)
    GivenTensor(name, tensor, false).reject_shape("its data is NULL");
}

void validate_tensors(const Description& given, Operands& operands) { TensorReader(given, operands).read(); }

void bind(const Description& given, Operands& operands) {
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor || !is_given(given.tensor(argument))) continue;
    const regard_tensor& tensor = given.tensor(argument);
    require_data(argument.name, tensor);
    if (has_index_view(argument)) {
      view_of<IndexView>(argument, operands).data = tensor.data;
    } else {
      view_of(argument, operands).data = tensor.data;
    }
  }
  operands.problem.dropout.seed = given.problem.dropout_seed;
  operands.problem.dropout.offset = given.problem.dropout_offset;
}

}  // namespace regard
