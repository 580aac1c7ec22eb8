// Prints docs/support.md from the back ends' own answers. It needs no GPU: see pretend_h100.cpp.
#include <algorithm>
#include <iostream>

#include "backends/cudnn/limits.hpp"
#include "conformance/arguments.hpp"
#include "conformance/cases/catalogue.hpp"
#include "dispatch/planned_call.hpp"

namespace regard {
namespace {

using conformance::Case;
using conformance::Storage;

constexpr regard_device host{REGARD_DEVICE_CPU, 0};
constexpr regard_device h100{REGARD_DEVICE_CUDA, 0};

constexpr const char* introduction = R"(# What each back end supports

Each row changes one thing in a call with bfloat16, batch 2, 8 heads, 1,024 tokens and head dim 128. A cell is that back
end's own answer for forward and backward, with the code of a refusal. The last column is what runs on an H100 when no
back end is named. Other GPUs run `tile` in place of `hopper`. [serving.md](serving.md#which-calls-it-takes) says
which calls `decode` takes, and [short.md](short.md#which-calls-it-takes) which go to `short`.

| Call | `cpu` | `tile` | `hopper` | `cudnn` | On an H100 |
|---|---|---|---|---|---|
)";

constexpr const char* conclusion = R"(
Options combine freely on `cpu` and `tile`, and [with a few exceptions](hopper.md) on `hopper`. `reference` takes every
option but C's `partial_keys`. The `cudnn` column shows what Regard hands to cuDNN, which may [decline more](cudnn.md).
`regard explain` answers for any call on your own machine.

`make support` writes this page, and a test checks that it is current.
)";

struct Row {
  const char* name;
  conformance::Shaper change;
};

void give_segments(Case& c) { c.queries.ids = c.keys.ids = std::vector<int64_t>(c.batch * c.sq, 1); }

void give_lengths(Case& c) { c.queries.lengths = c.keys.lengths = {c.sq, c.sq}; }

std::vector<Row> rows() {
  return {
      {"bfloat16", [](Case&) {}},
      {"float16", [](Case& c) { c.dtype = DType::float16; }},
      {"float32", [](Case& c) { c.dtype = DType::float32; }},
      {"head dim 8", [](Case& c) { c.dim = c.dim_v = 8; }},
      {"head dim 63", [](Case& c) { c.dim = c.dim_v = 63; }},
      {"head dim 256", [](Case& c) { c.dim = c.dim_v = 256; }},
      {"head dim 512", [](Case& c) { c.dim = c.dim_v = 512; }},
      {"head dim 192, and 128 for v", [](Case& c) { c.dim = 192; }},
      {"grouped heads", [](Case& c) { c.group = 4; }},
      {"one query", [](Case& c) { c.sq = 1; }},
      {"layout `bhsd`", [](Case& c) { c.layout = REGARD_BHSD; }},
      {"layout `sbhd`", [](Case& c) { c.layout = REGARD_SBHD; }},
      {"layout `thd`", [](Case& c) { conformance::pack(c, {c.sq, c.sq}, {c.skv, c.skv}); }},
      {"packed qkv", [](Case& c) { c.q.storage = c.k.storage = c.v.storage = Storage::padded; }},
      {"rows not aligned to 16 bytes", [](Case& c) { c.q.storage = Storage::unaligned; }},
      {"rows not contiguous", [](Case& c) { c.k.storage = Storage::column_major; }},
      {"`scale` below 0", [](Case& c) { c.scale = -0.1; }},
      {"`causal`", [](Case& c) { c.causal = true; }},
      {"`window`", [](Case& c) { c.left = c.right = 128; }},
      {"`seqlens_*`", give_lengths},
      {"`segment_ids_*`", give_segments},
      {"`segment_pos_*`",
       [](Case& c) {
         give_segments(c);
         c.queries.positions = c.keys.positions = c.queries.ids;
       }},
      {"`mask`", [](Case& c) { c.mask = {"bhqk"}; }},
      {"`bias` `[1, h, sq, skv]`, and its gradient", [](Case& c) { c.bias = {"1hqk"}; }},
      {"`bias` `[b, 1, 1, skv]`, and its gradient", [](Case& c) { c.bias = {"b11k"}; }},
      {"`relative_bias`, and its gradient", [](Case& c) { c.relative_bias = {"1ht"}; }},
      {"`block_indices` and `block_masks`", [](Case& c) { c.blocks = {"bh"}; }},
      {"`score_function`, and the gradient of `score_floats`",
       [](Case& c) {
         c.floats = c.skv;
         const auto gate = c.function("load_float", c.function("key"));
         c.function("multiply", c.function("score"), gate);
       }},
      {"`alibi_slopes`", [](Case& c) { c.slopes = conformance::Slopes::by_head; }},
      {"`softcap`", [](Case& c) { c.softcap = 50; }},
      {"`sinks`, and their gradient", [](Case& c) { c.sinks.emplace(); }},
      {"`dropout_p`", [](Case& c) { c.dropout = 0.1; }},
      {"a gradient from `lse`", [](Case& c) { c.dlse = true; }},
      {"`page_table`, which is forward only",
       [](Case& c) {
         give_lengths(c);
         c.page_size = 16;
       }},
      {"`draft_mask`, which is forward only", [](Case& c) { c.drafts = 8; }},
      {"k and v in e4m3, which is forward only", [](Case& c) { c.e4m3_cache = true; }},
      {"q, k and v in e4m3, which is forward only", [](Case& c) { c.e4m3_queries = c.e4m3_cache = true; }},
      {"`precision=\"8bit\"`, which is forward only", [](Case& c) { c.eight_bit_precision = true; }},
      {"latent decode: head dim 576, and 512 for v",
       [](Case& c) {
         c.sq = 1;
         c.dim = 576;
         c.dim_v = 512;
         c.gradients = "";
       }},
      {"`return_max_logit`", [](Case& c) { c.max_scores = true; }},
      {"forward-mode and second derivatives", [](Case& c) { c.tangents = "qkv"; }},
  };
}

Description description_of(const Case& spec, regard_device device, Operation operation, const char* backend) {
  // Planning reads no data. v gets an address of its own, so that it is not taken for a view of k.
  alignas(256) static std::byte memory[2][256];
  conformance::ByField<std::byte*> buffers;
  std::ranges::transform(
      conformance::lay_out(spec).items, buffers.items.begin(),
      [](const conformance::Geometry& tensor) { return tensor.given() ? memory[0] : nullptr; });
  buffers[conformance::Field::v] = memory[1];
  const conformance::Arguments arguments(spec, device, buffers);
  Description given{operation, arguments.problem, arguments.outputs};
  given.problem.backend = backend;
  if (spec.has_tangents())
    given.operation = operation == Operation::forward ? Operation::tangent : Operation::second;
  if (given.operation == Operation::tangent) given.outputs = {};
  if (has_gradients(given.operation)) given.gradients = arguments.gradients;
  given.tangents = arguments.tangents;
  return given;
}

std::string answer_of(const NamedBackend& backend, const Description& given) {
  const Candidacy candidacy(given);
  // cuDNN itself would need a real GPU.
  if (backend.name == "cudnn") {
    const Call& call = candidacy.call();
    if (!cudnn::features.includes(call.features))
      return sentence("no: ", code_for(cudnn::features.first_missing(call.features)));
    const std::optional<Refusal> refusal = cudnn::check_limits(call);
    if (refusal) return sentence("no: ", refusal->code);
    if (call.problem.may_round_to_8_bits) return "in 16 bits";
    return cudnn::copies_for(call).empty() ? "yes" : "by a copy";
  }
  const Verdict verdict = candidacy.explain(backend);
  if (verdict.state == REGARD_REFUSED) return sentence("no: ", verdict.code);
  if (verdict.state != REGARD_CHOSEN)
    fail(REGARD_UNSUPPORTED, backend.name, " cannot answer: ", verdict.reason);
  const PlannedCall planned(given);
  if (candidacy.call().problem.may_round_to_8_bits && !planned.plan().rounds_to_8_bits) return "in 16 bits";
  return planned.plan().copies.empty() ? "yes" : "by a copy";
}

template <class Ask>
void print_cell(const Case& spec, regard_device device, const char* backend, Ask ask) {
  const std::string forward = ask(description_of(spec, device, Operation::forward, backend));
  const std::string backward =
      spec.has_backward() ? ask(description_of(spec, device, Operation::backward, backend)) : forward;
  std::cout << ' ' << (forward == backward ? forward : sentence(forward, "; backward ", backward)) << " |";
}

void print_row(const Row& row) {
  Case spec{.batch = 2, .heads = 8, .sq = 1024, .skv = 1024, .dim = 128};
  row.change(spec);
  std::cout << "| " << row.name << " |";
  for (const char* name : {"cpu", "tile", "hopper", "cudnn"}) {
    const NamedBackend& backend = *std::ranges::find(backend_table(), name, &NamedBackend::name);
    print_cell(spec, backend.name == "cpu" ? host : h100, name,
               [&](const Description& given) { return answer_of(backend, given); });
  }
  print_cell(spec, h100, nullptr,
             [](const Description& given) { return sentence('`', Candidacy(given).choose().name, '`'); });
  std::cout << '\n';
}

}  // namespace
}  // namespace regard

int main() try {
  std::cout << regard::introduction;
  for (const regard::Row& row : regard::rows()) regard::print_row(row);
  std::cout << regard::conclusion;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
