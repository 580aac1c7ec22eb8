#include "cli/request.hpp"

#include <algorithm>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "cli/commands.hpp"
#include "conformance/targets.hpp"

namespace regard::cli {
namespace {

using conformance::Case;
using conformance::Pass;
using Text = const std::string&;
using Size = std::optional<int64_t>;

// The flags whose defaults depend on other flags.
struct Given {
  std::optional<regard_device> device;
  std::optional<DType> dtype;
  Size batch, heads, kv_heads, seq, seq_kv, dim, dim_v;
  bool forward_only = false;
};

Flag size_flag(const char* name, const char* help, Size& target, int64_t low = 1) {
  return {name, "N", help, [&target, low](Text text) { target = parse_integer(text, low, INT32_MAX); }};
}

Flag table_flag(const char* name, const char* help, conformance::Table& table) {
  return {name, "AXES", help, [&table](Text text) {
            const auto fits = [](char letter, char axis) { return letter == axis || letter == '1'; };
            if (!std::ranges::equal(text, std::string_view("bhqk"), fits)) {
              throw UsageError(
                  sentence("is '", text, "', but must be bhqk with 1 for each broadcast axis, as in 1hqk"));
            }
            table.axes = text;
          }};
}

regard_device parse_device(Text text) {
  const size_t colon = text.find(':');
  const size_t type = parse_choice(text.substr(0, colon), {"cpu", "cuda", "hip"});
  const int64_t index = colon == std::string::npos ? 0 : parse_integer(text.substr(colon + 1), 0, 1023);
  return {static_cast<regard_device_type>(type), static_cast<int32_t>(index)};
}

std::vector<Flag> flags_for(Request& request, Given& given) {
  Case& spec = request.spec;
  return {
      {"device", "NAME", "cpu, cuda[:N] or hip[:N]; by default the best",
       [&](Text t) { given.device = parse_device(t); }},
      {"backend", "NAME", "run on this back end or fail", [&](Text t) { request.setting.backend = t; }},
      {"dtype", "TYPE", "float32, float16 or bfloat16",
       [&](Text t) {
         given.dtype = static_cast<DType>(1 + parse_choice(t, {"float32", "float16", "bfloat16"}));
       }},
      {"layout", "AXES", "bshd, bhsd or sbhd",
       [&](Text t) { spec.layout = static_cast<regard_layout>(parse_choice(t, {"bshd", "bhsd", "sbhd"})); }},
      size_flag("batch", "sequences", given.batch),
      size_flag("heads", "query heads", given.heads),
      size_flag("kv-heads", "key-value heads; by default as --heads", given.kv_heads),
      size_flag("seq", "queries in a sequence", given.seq),
      size_flag("seq-kv", "keys in a sequence; by default as --seq", given.seq_kv),
      size_flag("dim", "head dim", given.dim),
      size_flag("dim-v", "v's head dim; by default as --dim", given.dim_v),
      switch_flag("causal", "causal, aligned bottom right", spec.causal),
      size_flag("window-left", "keys visible before the diagonal", spec.left, 0),
      size_flag("window-right", "keys visible after the diagonal", spec.right, 0),
      table_flag("mask", "a random boolean mask, such as b11k or bhqk", spec.mask),
      table_flag("bias", "a learned bias, such as 1hqk", spec.bias),
      {"alibi", nullptr, "an ALiBi slope for each head",
       [&](Text) { spec.slopes = conformance::Slopes::by_head; }},
      {"sinks", nullptr, "a learned sink for each head", [&](Text) { spec.sinks.emplace(); }},
      {"softcap", "X", "cap the scores", [&](Text t) { spec.softcap = parse_real(t); }},
      {"dropout", "P", "drop weights with this probability", [&](Text t) { spec.dropout = parse_real(t); }},
      {"page-size", "N", "keys in a paged cache; forward only",
       [&](Text t) { spec.page_size = parse_integer(t, 1, INT32_MAX); }},
      switch_flag("deterministic", "the same bits from every backward pass", request.setting.deterministic),
      switch_flag("forward-only", "leave out the backward pass", given.forward_only),
      json_flag(request.json)};
}

// The back end that will be asked for, by --backend or else by REGARD_BACKEND, without its variant.
std::string_view named_backend(const Request& request) {
  const std::string_view flag = request.setting.backend;
  const std::string_view name = flag.empty() ? environment_text("REGARD_BACKEND") : flag;
  return name.substr(0, name.find(':'));
}

// Takes the named back end's device, or with no name a GPU if there is one. A build without `cpu` falls back
// on the reference.
void choose_device(Request& request, const Given& given) {
  const std::string_view backend = named_backend(request);
  bool cpu_is_built = false;
  for (const regard_backend_info& info : conformance::describe_backends()) {
    if (info.name == std::string_view("cpu")) cpu_is_built = info.state != REGARD_NOT_BUILT;
    if (info.state != REGARD_ABLE) continue;
    const bool wanted = backend.empty() ? !info.experimental : backend == info.name;
    if (wanted && request.device.type == REGARD_DEVICE_CPU) request.device = info.device;
  }
  request.device = given.device.value_or(request.device);
  if (backend.empty() && request.device.type == REGARD_DEVICE_CPU && !cpu_is_built)
    request.setting.backend = "reference";
}

void choose_sizes(Request& request, const Given& given) {
  Case& spec = request.spec;
  const bool gpu = request.device.type != REGARD_DEVICE_CPU;
  const int64_t cpu_length = named_backend(request) == "reference" ? 256 : 2048;
  spec.dtype = given.dtype.value_or(gpu ? DType::bfloat16 : DType::float32);
  spec.batch = given.batch.value_or(gpu ? 2 : 1);
  spec.heads = given.heads.value_or(gpu ? 16 : 8);
  spec.sq = given.seq.value_or(gpu ? 8192 : cpu_length);
  spec.skv = given.seq_kv.value_or(spec.sq);
  spec.dim = given.dim.value_or(gpu ? 128 : 64);
  spec.dim_v = given.dim_v.value_or(spec.dim);
  const int64_t kv_heads = given.kv_heads.value_or(spec.heads);
  if (spec.heads % kv_heads != 0)
    throw UsageError(sentence("--kv-heads is ", kv_heads, ", but must divide the ", spec.heads, " heads"));
  spec.group = spec.heads / kv_heads;
}

// Refuses sizes whose products would overflow 64 bits later on.
void check_addressable(const Case& spec) {
  const auto check = [](const char* tensor, std::string_view axes, std::array<int64_t, 4> shape) {
    double elements = 1;
    for (size_t axis = 0; axis < axes.size(); ++axis)
      elements *= axes[axis] == '1' ? 1 : static_cast<double>(shape[axis]);
    if (elements > 0x1p58)
      throw UsageError(
          sentence(tensor, " would have ", elements, " elements, which is beyond any address space"));
  };
  const int64_t dim = std::max(spec.dim, spec.dim_v);
  check("q or out", "bhqd", {spec.batch, spec.heads, spec.sq, dim});
  check("k or v", "bhkd", {spec.batch, spec.kv_heads(), spec.skv + spec.page_size, dim});
  check("the mask", spec.mask.axes, {spec.batch, spec.heads, spec.sq, spec.skv});
  check("the bias", spec.bias.axes, {spec.batch, spec.heads, spec.sq, spec.skv});
}

void fill_pages(Case& spec) {
  const int64_t capacity = round_up(spec.skv, spec.page_size);
  if (capacity > INT32_MAX) {
    throw UsageError(sentence(spec.skv, " keys take ", capacity, " slots with --page-size ", spec.page_size,
                              ", but a sequence's pages may hold at most ", INT32_MAX));
  }
  spec.keys.lengths.assign(spec.batch, spec.skv);
  spec.skv = capacity;
}

}  // namespace

std::optional<Request> parse_request(std::span<char*> arguments, const char* summary) {
  Request request;
  Given given;
  if (!parse_flags(arguments, summary, flags_for(request, given))) return std::nullopt;
  choose_device(request, given);
  choose_sizes(request, given);
  check_addressable(request.spec);
  if (request.spec.page_size != 0) fill_pages(request.spec);
  if (given.forward_only) request.spec.gradients = "";
  return request;
}

std::vector<Pass> passes_of(const Request& request) {
  if (request.spec.has_backward()) return {Pass::forward, Pass::backward};
  return {Pass::forward};
}

const char* name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

std::string name_of(const Request& request) {
  return name_of_device(request.device) + name_of(request.spec) +
         (request.setting.deterministic ? " deterministic" : "");
}

}  // namespace regard::cli
