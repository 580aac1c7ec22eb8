// Segment id 0 at the start, in the middle and at the end of a row. The inputs hold NaN there.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

// Two runs, with padding before, between and after them. In the second sequence the padding between them
// takes two fifths of the row, so that a long row has whole tiles of it.
void append_padded_runs(Tokens& tokens, int64_t sequence, int64_t length, int64_t room) {
  const int64_t edge = length < 8 ? 1 : 3 + sequence;
  const Span gap = sequence == 1 ? Span{length * 3 / 10, length * 2 / 5} : Span{length / 2, edge};
  for (int64_t index = 0; index < room; ++index) {
    const bool in_gap = gap.first <= index && index < gap.first + gap.length;
    const bool pads = index < edge || in_gap || index >= length - edge;
    tokens.ids.push_back(pads ? 0 : index < gap.first ? 5 : 2);
  }
}

void pad_runs(Case& spec) {
  for (int64_t b = 0; b < spec.batch; ++b) {
    append_padded_runs(spec.queries, b, spec.query_span(b).length, spec.longest_queries());
    append_padded_runs(spec.keys, b, spec.key_span(b).length, spec.longest_keys());
  }
}

void pad_scattered(Case& spec, Random& random) {
  pad_runs(spec);
  for (Tokens* tokens : {&spec.queries, &spec.keys}) {
    for (int64_t& id : tokens->ids) {
      if (id != 0) id = random.pick({0, 1, 1, 1, 2, 2});
      tokens->positions.push_back(random.between(0, 60));
    }
  }
  spec.align = REGARD_ALIGN_DEFAULT;
}

// Once with runs, and once with scattered ids and their positions.
void add_both_ways(Catalogue& all, const std::string& name, int64_t sq, int64_t skv, const Shaper& shape) {
  for (const bool scattered : {false, true}) {
    all.in_each_dim(
        name,
        [&](Case& c) {
          c.batch = 2;
          c.heads = 1;
          c.causal = c.dlse = true;
          shape(c);
          if (scattered) {
            pad_scattered(c, all.random());
          } else {
            pad_runs(c);
          }
        },
        sq, skv);
  }
}

void use_pages(Case& spec) {
  spec.page_size = spec.dim == 128 ? 64 : 16;
  spec.keys.lengths = {spec.skv, spec.skv - 37};
}

void decode_from_cache(Case& spec) {
  spec.heads = 4;
  spec.group = 2;
  spec.gradients = "";
  spec.twin = [](Case& other) { other.poisoned = false; };
}

}  // namespace

void add_padding_cases(Catalogue& catalogue) {
  catalogue.family("padding");
  add_both_ways(catalogue, "short", 21, 27, [](Case& c) { c.heads = c.group = 2; });
  add_both_ways(catalogue, "causal", 650, 650, [](Case&) {});
  add_both_ways(catalogue, "full", 200, 330, [](Case& c) { c.causal = false; });
  add_both_ways(catalogue, "options", 200, 200, [](Case& c) {
    c.heads = c.group = 2;
    c.softcap = 3;
    c.slopes = Slopes::by_head;
    c.sinks = Pattern{};
    c.dropout = 0.2;
  });
  for (const char* axes : {"bhqk", "b11k", "bhq1"}) {
    add_both_ways(catalogue, "bias", 200, 208, [&](Case& c) { c.bias = {axes}; });
  }
  add_both_ways(catalogue, "bias-frozen", 200, 208, [](Case& c) {
    c.bias = {"bhqk"};
    c.gradients = "qkv";
  });
  add_both_ways(catalogue, "strided", 140, 140,
                [](Case& c) { c.q.storage = c.k.storage = c.v.storage = c.dout.storage = Storage::spaced; });
  add_both_ways(catalogue, "packed", 200, 270, [](Case& c) { pack(c, {c.sq, 141}, {c.skv, 141}, 0, 3); });
  add_both_ways(catalogue, "paged-prefill", 200, 320, use_pages);
  add_both_ways(catalogue, "decode", 6, 1100, decode_from_cache);
  add_both_ways(catalogue, "paged-decode", 6, 1088, [](Case& c) {
    decode_from_cache(c);
    use_pages(c);
  });
  // Long enough that hopper chooses its fused backward.
  add_both_ways(catalogue, "long", 2100, 2100, [](Case& c) {
    c.sampled = true;
    c.causal = c.dim == 64;
  });
}

}  // namespace regard::conformance
