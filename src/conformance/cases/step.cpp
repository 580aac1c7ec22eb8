// One step of a serving engine: packed queries of very different lengths, against a paged cache.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

// Each request's new queries, and its keys with the new ones.
struct Requests {
  std::vector<int64_t> queries, keys;

  void add(int64_t count, int64_t of_keys) {
    queries.push_back(count);
    keys.push_back(of_keys);
  }
};

void serve(Case& spec, const Requests& requests, int64_t page_size) {
  serve(spec, requests.queries, requests.keys, page_size);
}

void add_mixes(Catalogue& all) {
  for (const int64_t page_size : {1, 16}) {
    all.in_each_dim("mixed", [&](Case& c) {
      Requests requests;
      const int64_t decodes = all.random().between(30, 70);
      for (int64_t n = 0; n < decodes; ++n) {
        requests.add(all.random().pick({1, 1, 1, 1, 0, 5}), all.random().between(5, 900));
        if (n == 10) requests.add(all.random().between(90, 110), 2100);
        if (n == 20) requests.add(40, 1300);
      }
      requests.add(0, 0);
      c.heads = c.group = 4;
      serve(c, requests, page_size);
      c.launch = Launch::replayed;
    });
  }
  // More requests than a block has threads, with windows that begin inside a page.
  all.add("many-requests", DType::bfloat16, {1, 1, 64}, [&](Case& c) {
    Requests requests;
    for (int n = 0; n < 600; ++n)
      requests.add(n == 400 ? 150 : 1, n == 400 ? 150 : all.random().between(1, 330));
    c.heads = c.group = 2;
    c.left = 100;
    c.sinks = Pattern{};
    serve(c, requests, 16);
  });
}

// More short decodes than a GPU has blocks. With a `prompt`, one request is longer than `max_seqlen_q` says.
void add_short_decodes(Catalogue& all) {
  const auto add = [&](DType type, int64_t dim, bool e4m3, int64_t prompt) {
    all.add("short-decodes", type, {1, 1, dim}, [&](Case& c) {
      Requests requests;
      for (int n = 0; n < 205; ++n)
        requests.add(n == 7 ? prompt : all.random().pick({0, 1, 1, 2}), all.random().between(20, 90));
      c.heads = 4;
      c.group = 2;
      c.left = 50;
      c.sinks = Pattern{};
      c.e4m3_cache = e4m3;
      serve(c, requests, all.random().pick({1, 16}));
      c.queries.hint = 2;
      c.launch = Launch::replayed;
    });
  };
  add(DType::bfloat16, 64, false, 0);
  add(DType::float16, 40, false, 19);
  add(DType::bfloat16, 128, false, 19);
  add(DType::bfloat16, 64, true, 19);
  add(DType::float16, 96, true, 0);
}

// A few requests with long caches, whose keys must be split to fill a GPU.
void add_long_caches(Catalogue& all) {
  const std::array<Shaper, 7> options{
      [](Case&) {},
      [](Case& c) { c.left = 1200; },
      [](Case& c) { c.softcap = 2; },
      [](Case& c) { c.sinks = [](const Element& e) { return 6 + e.noise; }; },
      [](Case& c) { c.dropout = 0.25; },
      [](Case& c) { c.mask = {"b1qk", [](const Element& e) { return e.column < 1000 ? -1 : e.noise; }}; },
      [](Case& c) {
        c.float32_bias = true;
        c.bias = {"b11k", constant(-1e9F)};
      }};
  for (const Shaper& option : options) {
    all.add("long-cache", all.random().pick({DType::bfloat16, DType::float16}),
            {1, 1, all.random().pick({40, 64, 128, 256})}, [&](Case& c) {
              c.heads = c.group = 2;
              serve(c, {{1, all.random().between(20, 120), 3}, {2500, 2300, 700}},
                    all.random().pick({0, 3, 32}));
              option(c);
            });
  }
  all.in_each_dim(
      "chunk-then-backward",
      [](Case& c) {
        c.heads = c.group = 2;
        c.causal = true;
      },
      140, 1900);
}

// The heads of a group share a tile, whose rows they may not divide evenly.
void add_groups(Catalogue& all) {
  for (const int64_t group : {3, 7, 12, 24, 64, 72}) {
    all.add("group", all.random().pick({DType::bfloat16, DType::float16}),
            {1, 1, all.random().pick({64, 128, 192})}, [&](Case& c) {
              c.group = group;
              c.heads = group < 20 ? 2 * group : group;
              c.sinks = Pattern{};
              c.left = all.random().pick({20, 1000});
              serve(c, {{1, 500 / group + 20, 2}, {300, 200, 2}}, all.random().pick({0, 16}));
              if (c.page_size == 0) c.gradients = "qkvs";
            });
  }
}

void add_invariance(Catalogue& all) {
  all.in_each_dim("invariant", [](Case& c) {
    c.heads = c.group = 2;
    serve(c, {{1, 4, 70, 1}, {2300, 2100, 300, 90}}, 16);
    c.twin = [](Case& other) { serve(other, {{1, 4, 70, 1, 200, 1}, {2300, 2100, 300, 90, 200, 4000}}, 1); };
  });
}

void add_drafts(Catalogue& all) {
  const auto grow_trees = [&](Case& c, int64_t drafts) {
    c.heads = 4;
    c.group = all.random().pick({1, 4});
    c.drafts = drafts;
    c.gradients = "";
    if (all.random().one_in(3)) c.softcap = 5;
    if (all.random().one_in(3)) c.left = 200;
  };
  for (const int64_t drafts : {6, 150}) {
    all.in_each_dim("drafts", [&](Case& c) {
      grow_trees(c, drafts);
      serve(c, {{drafts, 1, drafts + 1, drafts - 2, 0, 4}, {drafts + 126, 90, 300, drafts - 2, 7, 2}},
            all.random().pick({0, 1, 16}));
    });
  }
  all.in_each_dim(
      "drafts-alone",
      [&](Case& c) {
        grow_trees(c, c.sq);
        c.batch = 2;
        c.keys.lengths = {c.skv, 68};
      },
      8, 1100);
}

}  // namespace

void add_step_cases(Catalogue& catalogue) {
  catalogue.family("step");
  add_mixes(catalogue);
  add_short_decodes(catalogue);
  add_long_caches(catalogue);
  add_groups(catalogue);
  add_invariance(catalogue);
  add_drafts(catalogue);
}

}  // namespace regard::conformance
