// Attention with no option but causality: sizes, heads, layouts and gradients.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

void nothing(Case& /*spec*/) {}
void causal(Case& spec) { spec.causal = true; }

void add_lengths(Catalogue& all) {
  all.in_each_dim("one-tile", [](Case& c) { c.heads = 1; }, 64, 64);
  all.in_each_dim("whole-tiles", nothing, 256, 384);
  all.in_each_dim("whole-tiles", causal, 256, 256);
  for (int round = 0; round < 2; ++round) {
    all.everywhere("lengths", {5 + 12 * round, 7 + 26 * round, 8 + 24 * round},
                   [&](Case& c) { c.causal = round == 1; });
  }
  all.everywhere("top-left", {9, 5, 16}, [](Case& c) {
    c.causal = true;
    c.align = REGARD_ALIGN_TOP_LEFT;
  });
  all.in_each_dim("default-align", [](Case& c) {
    c.causal = true;
    c.align = REGARD_ALIGN_DEFAULT;
  });
  all.in_each_dim("one-key", nothing, 0, 1);
  all.in_each_dim("one-query", causal, 1, 0);
  all.in_each_dim("long-keys", [](Case& c) { c.heads = 1; }, 150, 2100);
  all.in_each_dim("long-queries", [](Case& c) { c.heads = 1; }, 1300, 200);
  all.in_each_dim("long", [](Case& c) { c.causal = c.sampled = true; }, 1050, 1100);
  // Scores that keep rising make every tile rescale the ones before.
  all.in_each_dim(
      "rising-scores",
      [](Case& c) {
        c.q.values = [](const Element& e) { return e.column < 16 ? 2 : e.noise; };
        c.k.values = [](const Element& e) {
          return e.column < 16 ? static_cast<float>(e.row) / 64 : e.noise;
        };
      },
      70, 520);
  all.in_each_dim("peaked", [](Case& c) { c.q.values = [](const Element& e) { return 8 * e.noise; }; });
  all.in_each_dim("tiny-dout",
                  [](Case& c) { c.dout.values = [](const Element& e) { return e.noise / 1024; }; });
}

void add_empty_tensors(Catalogue& all) {
  all.in_each_type("no-keys", {70, 0, 64}, nothing);
  all.in_each_type("no-queries", {0, 70, 64}, nothing);
  all.in_each_type("no-batch", {8, 8, 64}, [](Case& c) { c.batch = 0; });
  all.in_each_type("no-heads", {8, 8, 64}, [](Case& c) { c.heads = 0; });
}

void add_heads(Catalogue& all) {
  for (const int64_t group : {2, 3, 6}) {
    all.in_each_dim(
        "grouped",
        [&](Case& c) {
          c.heads = 6;
          c.group = group;
          c.causal = group != 3;
        },
        130, 0);
  }
  // Far more tiles than a GPU has multiprocessors, so that each persistent block takes several.
  for (const bool uneven : {false, true}) {
    all.in_each_dim(
        "many-tiles",
        [&](Case& c) {
          c.batch = 7;
          c.heads = 24;
          c.group = uneven ? 4 : 1;
          c.causal = uneven;
          c.sampled = true;
          c.needs = Needs::gpu;
        },
        270, 270);
  }
}

void add_dims(Catalogue& all) {
  for (const int64_t dim : {1,   2,   7,   8,   16,  17,  32,  40,  48,  63,  72,  80, 96,
                            100, 112, 129, 160, 192, 224, 248, 257, 320, 384, 511, 512}) {
    all.in_each_type("dim", {67, 135, dim}, [&](Case& c) { c.causal = all.random().one_in(2); });
  }
  const std::array<std::pair<int64_t, int64_t>, 8> pairs{
      {{192, 128}, {128, 64}, {64, 128}, {64, 256}, {256, 32}, {5, 33}, {16, 512}, {512, 1}}};
  for (const auto& dims : pairs) {
    all.in_each_type("dim-v", {all.edge(), all.edge(), dims.first}, [&](Case& c) {
      c.dim_v = dims.second;
      c.causal = all.random().one_in(2);
    });
  }
}

void add_layouts(Catalogue& all) {
  for (const regard_layout layout : {REGARD_BSHD, REGARD_BHSD, REGARD_SBHD}) {
    all.in_each_dim(
        "layout",
        [&](Case& c) {
          c.layout = layout;
          c.batch = 3;
        },
        70, 130);
  }
  for (const Storage storage : {Storage::transposed, Storage::padded, Storage::spaced, Storage::column_major,
                                Storage::heads_inner, Storage::reversed}) {
    all.in_each_dim(
        "strides",
        [&](Case& c) {
          c.batch = 2;
          c.dlse = true;
          c.q.storage = c.k.storage = c.v.storage = c.dout.storage = c.out = storage;
        },
        70, 130);
  }
}

void add_gradients(Catalogue& all) {
  for (const char* wanted : {"", "q", "k", "v", "qk", "kv", "qv"}) {
    all.in_each_dim(
        "gradients",
        [&](Case& c) {
          c.gradients = wanted;
          c.lse = all.random().one_in(2);
        },
        70, 130);
  }
  all.in_each_dim("dlse", [](Case& c) { c.dlse = c.causal = true; });
  all.in_each_dim("dlse-alone", [](Case& c) {
    c.dlse = true;
    c.dout.values = constant(0);
  });
}

// The windows of a vision model, and cross attention to a prompt.
void add_short_sequences(Catalogue& all) {
  int turn = 0;
  for (const Sizes sizes :
       {Sizes{7, 7, 32}, {16, 16, 64}, {49, 49, 32}, {64, 64, 64}, {33, 20, 128}, {100, 100, 32}}) {
    all.add("short-learned-bias", all_types.at(turn++ % 2), sizes, [&](Case& c) {
      c.batch = 1500 / c.sq + 1;
      c.heads = 3;
      c.bias = {"1hqk"};
      c.float32_bias = turn % 3 == 0;
      if (c.sq == 49) c.mask = {"b1qk", [](const Element& e) { return e.noise + 1; }};
    });
    all.add("short", all_types.at(turn % 2), sizes, [&](Case& c) {
      c.batch = 700 / c.sq + 1;
      c.causal = turn % 2 == 0;
      c.layout = turn % 3 == 0 ? REGARD_BHSD : REGARD_BSHD;
    });
  }
  for (const int64_t dim : {40, 64, 80, 128, 160}) {
    all.add("short-cross", all_types.at(turn++ % 2), {40'000 / dim, 77, dim}, [&](Case& c) {
      c.batch = 2;
      if (dim == 64) c.keys.lengths = {77, 9};
    });
  }
}

}  // namespace

void add_plain_cases(Catalogue& catalogue) {
  catalogue.family("plain");
  add_lengths(catalogue);
  add_empty_tensors(catalogue);
  add_heads(catalogue);
  add_dims(catalogue);
  add_layouts(catalogue);
  add_gradients(catalogue);
  add_short_sequences(catalogue);
}

}  // namespace regard::conformance
