// A few queries against a cache of keys, whole or in pages.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

void use_cache(Case& spec) {
  spec.batch = 3;
  spec.heads = 4;
  spec.group = 4;
  spec.causal = true;
  spec.gradients = "";
  spec.keys.lengths = {spec.skv, spec.skv / 3, 17};
}

void clear_unused_slots(Case& spec) { spec.poisoned = false; }

void add_whole_caches(Catalogue& all) {
  for (const int64_t sq : {1, 3, 16}) all.in_each_dim("cache", use_cache, sq, 1100);
  for (const int64_t group : {1, 7, 32, 72}) {
    all.in_each_dim(
        "group",
        [&](Case& c) {
          use_cache(c);
          c.group = group;
          c.heads = 2 * group;
        },
        all.random().between(1, 2), 300);
  }
  all.in_each_dim(
      "no-lengths",
      [](Case& c) {
        c.heads = c.group = 8;
        c.gradients = "";
      },
      1, 5000);
  all.in_each_dim(
      "uneven",
      [&](Case& c) {
        use_cache(c);
        c.batch = 12;
        c.keys.lengths = {0, 1, 63, 64, 65, c.skv, 0, 128, 129, 255, 7, 256};
        c.twin = clear_unused_slots;
      },
      1, 1500);
  all.in_each_dim(
      "batch-invariant",
      [](Case& c) {
        use_cache(c);
        c.twin = [](Case& other) {
          other.batch = 9;
          other.skv = 2 * other.skv + 64;
          other.keys.lengths = {other.keys.lengths[0], other.skv, 17, 5, 600, 0, 1, 300, 900};
        };
      },
      2, 900);
  all.in_each_dim(
      "then-backward",
      [](Case& c) {
        use_cache(c);
        c.gradients = "qkv";
      },
      4, 700);
}

void add_mixed_batches(Catalogue& all) {
  all.in_each_dim(
      "many-sequences",
      [&](Case& c) {
        use_cache(c);
        c.batch = all.random().between(70, 170);
        c.heads = c.group = 2;
        c.sinks = Pattern{};
        c.keys.lengths.resize(c.batch);
        for (int64_t& length : c.keys.lengths)
          length = all.random().one_in(25) ? c.skv : all.random().between(0, 2);
      },
      1, 330);
  all.in_each_dim(
      "uneven-queries",
      [](Case& c) {
        use_cache(c);
        c.queries.lengths = {3, 0, c.sq};
        c.twin = [](Case& other) { other.sq = other.queries.lengths[2] = 4; };
      },
      9, 1100);
  for (const int64_t hint : {0, 1, 9}) {
    all.in_each_dim(
        "packed-queries",
        [&](Case& c) {
          use_cache(c);
          c.batch = 5;
          c.left = 300;
          c.page_size = all.random().pick({0, 5});
          pack(c, {1, 9, 0, 2, 1}, {400, 370, 30, 1, 0}, all.random().between(0, 1), 2);
          c.queries.hint = hint;
        },
        1, 400);
  }
  all.in_each_dim(
      "paged-invariant",
      [](Case& c) {
        use_cache(c);
        c.left = 1100;
        c.page_size = 16;
        c.twin = [](Case& other) {
          other.batch = 1;
          other.page_size = 7;
          other.keys.lengths.resize(1);
        };
      },
      1, 1232);
}

void add_head_dims(Catalogue& all) {
  for (const auto& [dim, dim_v] : {std::pair{8, 8}, {72, 40}, {192, 128}, {32, 248}}) {
    all.add("head-dims", all.random().pick({DType::bfloat16, DType::float16}), {5, 700, dim},
            [dim_v](Case& c) {
              use_cache(c);
              c.dim_v = dim_v;
            });
  }
}

void add_pages(Catalogue& all) {
  for (const int64_t page_size : {1, 3, 16, 48, 64, 256}) {
    for (const bool prefill : {false, true}) {
      all.in_each_dim(
          prefill ? "paged-prefill" : "paged",
          [&](Case& c) {
            use_cache(c);
            c.page_size = page_size;
            c.twin = clear_unused_slots;
            c.index_type = all.random().pick({DType::int32, DType::int64});
            if (prefill) c.heads = c.group = 2;
            if (prefill && all.random().one_in(2)) pack(c, {c.sq, 1, 9}, std::vector(c.keys.lengths));
          },
          prefill ? 130 : all.random().between(1, 4), prefill ? 300 : 600);
    }
  }
}

void add_options(Catalogue& all) {
  const std::array<Shaper, 7> options{
      [](Case& c) { c.left = 130; },
      [](Case& c) { c.softcap = 2; },
      [](Case& c) { c.sinks = [](const Element& e) { return 4 + e.noise; }; },
      [](Case& c) { c.slopes = Slopes::by_batch_and_head; },
      [](Case& c) { c.mask = {"b1qk", [](const Element& e) { return e.column < 300 ? -1 : e.noise; }}; },
      [](Case& c) { c.bias = {"bhqk"}; },
      [](Case& c) { c.dropout = 0.25; }};
  for (const Shaper& option : options) {
    all.in_each_dim(
        "option",
        [&](Case& c) {
          use_cache(c);
          option(c);
          c.page_size = all.random().pick({0, 16});
        },
        all.random().between(1, 5), 720);
  }
  // This fails a kernel that merges split keys by lse, which loses the sum beside such a bias.
  all.in_each_dim(
      "huge-bias",
      [](Case& c) {
        use_cache(c);
        c.float32_bias = true;
        c.bias = {"b11k", constant(-1e9F)};
      },
      1, 1100);
}

// The graph is captured while the caches are empty.
void add_grown_caches(Catalogue& all) {
  for (const int64_t page_size : {0, 16}) {
    all.in_each_dim(
        "grown-in-graph",
        [&](Case& c) {
          use_cache(c);
          c.page_size = page_size;
          c.launch = Launch::replayed;
          c.needs = Needs::gpu;
        },
        1, 2400);
  }
}

void add_short_prefills(Catalogue& all) {
  for (const int64_t sq : {17, 70, 128}) {
    all.in_each_dim(
        "short-prefill",
        [&](Case& c) {
          use_cache(c);
          c.batch = 2;
          c.heads = c.group = sq == 17 ? 5 : 1;
          c.keys.lengths = {c.skv, 100};
          c.page_size = sq == 70 ? 16 : 0;
          if (sq == 70) c.queries.lengths = {c.sq, 9};
          if (sq == 128) c.slopes = Slopes::by_batch_and_head;
        },
        sq, 2112);
  }
}

}  // namespace

void add_decode_cases(Catalogue& catalogue) {
  catalogue.family("decode");
  add_whole_caches(catalogue);
  add_pages(catalogue);
  add_options(catalogue);
  add_mixed_batches(catalogue);
  add_head_dims(catalogue);
  add_grown_caches(catalogue);
  add_short_prefills(catalogue);
}

}  // namespace regard::conformance
