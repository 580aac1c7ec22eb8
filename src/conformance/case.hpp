// One call to check, described by what it means. Its data follows from its seed.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "conformance/formula.hpp"

namespace regard::conformance {

// The element that a Pattern is asked for. Rows and columns count within a sequence, whatever the layout.
struct Element {
  int64_t batch, head, row, column;
  int64_t rows, columns;
  float noise;  // close to a standard normal
};
using Pattern = std::function<float(const Element&)>;  // an empty one stands for the noise itself

// How a tensor lies in memory. The first three keep rows contiguous and aligned to 16 bytes, if dims allow.
enum class Storage : uint8_t {
  dense,
  transposed,    // the outer axes in reverse order
  padded,        // unused space after each row, as in a packed qkv
  unaligned,     // starts 1 to 3 elements into its buffer
  spaced,        // every second element
  column_major,  // rows are the innermost axis
  heads_inner,
  reversed,      // negative strides
  shared_heads,  // head stride 0
  broadcast,     // every stride 0
  far,           // rows are 2^30 elements apart
};

// An input. Its gradient is stored in the same way, except that no stride of a gradient is 0.
struct Operand {
  Pattern values;
  Storage storage = Storage::dense;
};

// A mask, which is true where its value is positive, or a bias.
struct Table {
  std::string axes;  // "bhqk", with 1 for each axis that it broadcasts over; empty if it is not given
  Pattern values;
  Storage storage = Storage::dense;

  bool given() const { return !axes.empty(); }
};

// A block-sparse mask, whose lists are drawn at random.
struct Blocks {
  std::string axes;                  // "bh", with 1 for each axis that it broadcasts over
  int percent = 60;                  // the share of the blocks that are listed
  bool masked = true;                // whether some listed blocks have masks
  Storage storage = Storage::dense;  // of the masks

  bool given() const { return !axes.empty(); }
};

// The index tensors of the queries or of the keys. An empty one is not given.
struct Tokens {
  std::vector<int64_t> lengths, offsets;
  std::vector<int64_t> ids, positions;  // [batch, longest sequence]
  int64_t hint = 0;
};

struct Span {
  int64_t first = 0;
  int64_t length = 0;
};

enum class Slopes : uint8_t { none, by_head, by_batch_and_head };

// What is wrong with the call. Bad indices are an error at once on a CPU, and afterwards on a GPU.
enum class Flaw : uint8_t { none, extra_value, lengths, offsets, pages, segments, blocks, block_masks };

enum class Needs : uint8_t { any_device, gpu, second_gpu };

enum class Launch : uint8_t {
  direct,
  late_stream,  // the stream is held up, so work on any other stream comes too early
  replayed,     // captured in a graph, and checked on a second replay with a new random state and more tokens
};

struct Case {
  std::string kind;  // "family/name"
  DType dtype = DType::bfloat16;
  regard_layout layout = REGARD_BSHD;
  int64_t batch = 1, heads = 2;
  int64_t group = 1;        // query heads to a key-value head
  int64_t sq = 1, skv = 1;  // all the tokens, for a side with offsets
  int64_t dim = 64, dim_v = dim;

  std::optional<double> scale, softcap;
  bool causal = false;
  std::optional<int64_t> left, right;
  regard_align align = REGARD_ALIGN_BOTTOM_RIGHT;
  int64_t shift = 0;
  Table mask, bias;
  Blocks blocks;
  Table relative_bias;  // its axes are "bht"
  Formula function;
  int64_t floats = 0, integers = 0;  // how many of each the function may load
  int64_t drafts = 0;                // the size of a random draft mask
  bool float32_bias = false;
  Slopes slopes = Slopes::none;
  std::optional<Pattern> sinks;

  double dropout = 0;
  std::array<int64_t, 4> dropout_origin{};
  bool state_on_device = false;

  Tokens queries, keys;
  int64_t page_size = 0;  // with pages, skv is a sequence's capacity
  DType index_type = DType::int32;
  Storage index_storage = Storage::dense;

  Operand q, k, v, dout;
  bool e4m3_cache = false;
  bool e4m3_queries = false;  // needs `e4m3_cache`; `dtype` is then out's, bfloat16
  bool eight_bit_precision = false;
  std::string descales;    // "bg", with 1 for each axis that they broadcast over; empty if they are not given
  Pattern descale_values;  // by default about 1/2. float32 must hold their products with e4m3
  bool v_in_k = false;     // v is a view of k's first columns
  Storage out = Storage::dense;     // of out and lse
  std::string gradients = "qkvbs";  // of q, k, v and sinks; b is the biases and the function's floats
  // The inputs that have tangents, named as in `gradients`. With any, the second pass takes backward's place.
  std::string tangents;
  bool tangent_writes_outputs = false;
  Pattern key_tangents;  // the values of tk and tbias
  bool lse = true, dlse = false, max_scores = false;
  bool poisoned = true;  // unused memory and what lies under segment id 0 hold NaN, or else 0

  Flaw flaw = Flaw::none;
  Needs needs = Needs::any_device;
  Launch launch = Launch::direct;
  int repeats = 0;        // at least this many further runs must give the same bits
  bool sampled = false;   // too big to check whole
  bool unbiased = false;  // out's errors must average to nearly 0
  // Changes the case into a second call. A sequence that has the same lengths in both must get the same bits.
  std::function<void(Case&)> twin;
  uint64_t seed = 0;

  int64_t kv_heads() const { return heads / group; }
  bool packed() const { return layout == REGARD_THD; }
  bool wants(char gradient) const { return gradients.find(gradient) != std::string::npos; }
  bool moves(char input) const { return tangents.find(input) != std::string::npos; }
  bool has_tangents() const { return !tangents.empty(); }
  DType cache_type() const { return e4m3_cache ? DType::e4m3 : dtype; }
  bool has_eight_bit_products() const { return e4m3_queries || eight_bit_precision; }
  bool has_backward() const;
  float scale_or_default() const;

  Span query_span(int64_t sequence) const;
  Span key_span(int64_t sequence) const;
  // Whether the token has segment id 0.
  bool pads_query(int64_t sequence, int64_t index) const;
  bool pads_key(int64_t sequence, int64_t index) const;
  // How many queries and keys a mask, a bias or segment ids must cover.
  int64_t longest_queries() const;
  int64_t longest_keys() const;
  // How many keys k or a row of pages has room for.
  int64_t key_capacity() const { return page_size == 0 ? skv : round_up(skv, page_size); }
};

// The kind, sizes and options in one line.
std::string name_of(const Case& spec);

// About the multiply-adds of a forward pass, with short sequences rounded up towards a tile.
double cost_of(const Case& spec);

}  // namespace regard::conformance
