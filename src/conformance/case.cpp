#include "conformance/case.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace regard::conformance {
namespace {

Span span_of(const Tokens& tokens, int64_t capacity, int64_t sequence) {
  Span span{0, capacity};
  if (!tokens.offsets.empty()) {
    span = {tokens.offsets[sequence], tokens.offsets[sequence + 1] - tokens.offsets[sequence]};
  }
  if (!tokens.lengths.empty()) span.length = tokens.lengths[sequence];
  return span;
}

int64_t longest(const Tokens& tokens, int64_t capacity, int64_t batch) {
  if (tokens.offsets.empty()) return capacity;
  int64_t most = 1;
  for (int64_t b = 0; b < batch; ++b) most = std::max(most, span_of(tokens, capacity, b).length);
  return most;
}

bool has_id_zero(const Tokens& tokens, int64_t batch, int64_t sequence, int64_t index) {
  return !tokens.ids.empty() && tokens.ids[sequence * std::ssize(tokens.ids) / batch + index] == 0;
}

void write_sizes(std::ostream& text, const Case& spec) {
  constexpr std::array types{"", "f32", "f16", "bf16"};
  constexpr std::array layouts{"", " bhsd", " sbhd", " thd"};
  text << ' ' << types.at(static_cast<size_t>(spec.dtype)) << " d" << spec.dim;
  if (spec.dim_v != spec.dim) text << '/' << spec.dim_v;
  text << " b" << spec.batch << " h" << spec.heads;
  if (spec.group != 1) text << '/' << spec.kv_heads();
  text << ' ' << spec.sq << 'x' << spec.skv << layouts.at(spec.layout);
}

void write_visibility(std::ostream& text, const Case& spec) {
  if (spec.causal) text << " causal";
  if (spec.left || spec.right) {
    text << " window=" << (spec.left ? std::to_string(*spec.left) : "") << ','
         << (spec.right ? std::to_string(*spec.right) : "");
  }
  if (spec.align == REGARD_ALIGN_TOP_LEFT) text << " top-left";
  if (spec.align == REGARD_ALIGN_SHIFT) text << " shift=" << spec.shift;
  if (spec.mask.given()) text << " mask=" << spec.mask.axes;
  if (spec.blocks.given())
    text << " blocks=" << spec.blocks.axes << ':' << spec.blocks.percent
         << (spec.blocks.masked ? "%" : "%-whole");
  if (spec.drafts != 0) text << " drafts=" << spec.drafts;
  if (!spec.queries.lengths.empty() || !spec.keys.lengths.empty()) text << " lengths";
  if (!spec.queries.ids.empty()) text << (spec.queries.positions.empty() ? " segments" : " positions");
  if (spec.page_size != 0) text << " page=" << spec.page_size;
}

void write_cache(std::ostream& text, const Case& spec) {
  if (spec.e4m3_cache) text << (spec.e4m3_queries ? " all-e4m3" : " e4m3");
  if (spec.eight_bit_precision) text << " 8bit";
  if (!spec.descales.empty()) text << " descales=" << spec.descales;
  if (spec.v_in_k) text << " latent";
}

void write_scores(std::ostream& text, const Case& spec) {
  if (spec.scale) text << " scale=" << *spec.scale;
  if (spec.softcap) text << " softcap=" << *spec.softcap;
  if (spec.bias.given()) text << " bias=" << spec.bias.axes << (spec.float32_bias ? ":f32" : "");
  if (spec.relative_bias.given()) text << " relative=" << spec.relative_bias.axes;
  if (spec.function.given()) text << " function";
  if (spec.slopes != Slopes::none) text << " alibi";
  if (spec.sinks) text << " sinks";
  if (spec.dropout > 0) text << " dropout=" << spec.dropout;
}

void write_storage(std::ostream& text, const Case& spec) {
  constexpr std::array names{"dense",        "transposed",   "padded",      "unaligned",
                             "spaced",       "column-major", "heads-inner", "reversed",
                             "shared-heads", "broadcast",    "far"};
  const std::array<std::pair<const char*, Storage>, 7> tensors{{{"q", spec.q.storage},
                                                                {"k", spec.k.storage},
                                                                {"v", spec.v.storage},
                                                                {"out", spec.out},
                                                                {"dout", spec.dout.storage},
                                                                {"mask", spec.mask.storage},
                                                                {"bias", spec.bias.storage}}};
  for (const auto& [tensor, storage] : tensors) {
    if (storage != Storage::dense) text << ' ' << tensor << ':' << names.at(static_cast<size_t>(storage));
  }
}

}  // namespace

bool Case::has_backward() const {
  const bool has_terms = bias.given() || relative_bias.given() || floats != 0;
  const bool any =
      wants('q') || wants('k') || wants('v') || (wants('b') && has_terms) || (wants('s') && sinks);
  return any && page_size == 0 && drafts == 0 && !e4m3_cache && !eight_bit_precision;
}

float Case::scale_or_default() const {
  return static_cast<float>(scale.value_or(1 / std::sqrt(static_cast<double>(dim))));
}

Span Case::query_span(int64_t sequence) const { return span_of(queries, sq, sequence); }
Span Case::key_span(int64_t sequence) const { return span_of(keys, skv, sequence); }
bool Case::pads_query(int64_t sequence, int64_t index) const {
  return has_id_zero(queries, batch, sequence, index);
}
bool Case::pads_key(int64_t sequence, int64_t index) const {
  return has_id_zero(keys, batch, sequence, index);
}
int64_t Case::longest_queries() const { return longest(queries, sq, batch); }
int64_t Case::longest_keys() const { return longest(keys, skv, batch); }

std::string name_of(const Case& spec) {
  std::ostringstream text;
  text << spec.kind;
  write_sizes(text, spec);
  write_visibility(text, spec);
  write_scores(text, spec);
  write_cache(text, spec);
  write_storage(text, spec);
  if (spec.max_scores) text << " max-scores";
  if (spec.has_tangents())
    text << " tangents=" << spec.tangents << (spec.tangent_writes_outputs ? "+outputs" : "");
  if (!spec.has_backward()) {
    text << " forward";
  } else {
    if (spec.gradients != Case{}.gradients) text << " grads=" << spec.gradients;
    if (spec.dlse) text << " dlse";
  }
  return text.str();
}

double cost_of(const Case& spec) {
  constexpr int64_t half_tile = 32;
  double pairs = 0;
  for (int64_t b = 0; b < spec.batch; ++b) {
    pairs +=
        static_cast<double>((spec.query_span(b).length + half_tile) * (spec.key_span(b).length + half_tile));
  }
  const double passes = spec.has_tangents() || spec.function.given() ? 3 : 1;
  return passes * pairs * static_cast<double>(spec.heads * (spec.dim + spec.dim_v + half_tile));
}

}  // namespace regard::conformance
