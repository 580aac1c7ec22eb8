// Caches in e4m3, and latent ones.
#include <limits>

#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

void in_e4m3(Case& spec) {
  spec.e4m3_cache = true;
  spec.descales = "bg";
}

void as_latent(Case& spec, int64_t heads) {
  spec.heads = spec.group = heads;
  spec.dim_v = 512;
  spec.v_in_k = true;
  spec.gradients = "";
}

void add_e4m3(Catalogue& all) {
  for (const int64_t queries : {1, 5, 16}) {
    all.in_each_dim(
        "e4m3-decode",
        [](Case& c) {
          in_e4m3(c);
          c.batch = 2;
          c.group = 4;
          c.heads = 8;
          c.causal = true;
          c.keys.lengths = {c.skv, 77};
        },
        queries, 420);
  }
  all.in_each_dim("e4m3-prefill", [](Case& c) { c.e4m3_cache = c.causal = true; });
  for (const int64_t page_size : {1, 16}) {
    all.in_each_dim("e4m3-mixed", [&](Case& c) {
      in_e4m3(c);
      c.heads = c.group = 4;
      serve(c, {1, 70, 0, 3, 1}, {700, 300, 0, 130, 1}, page_size);
      c.launch = Launch::replayed;
    });
  }
  all.in_each_dim("e4m3-invariant", [](Case& c) {
    in_e4m3(c);
    c.heads = c.group = 2;
    serve(c, {1, 20}, {1300, 90}, 16);
    c.twin = [](Case& other) { serve(other, {1, 20, 1}, {1300, 90, 2000}, 1); };
  });
}

// Requests with so many queries that a GPU first widens their keys into the workspace.
void add_e4m3_prompts(Catalogue& all) {
  const auto add = [&](const char* name, const Shaper& shape) {
    all.in_each_type(name, {70, 600, 64}, [&](Case& c) {
      in_e4m3(c);
      c.heads = 8;
      c.group = 4;
      shape(c);
    });
  };
  add("e4m3-prompts", [](Case& c) { c.batch = 2; });
  add("e4m3-prompts-window", [](Case& c) {
    serve(c, {66, 1, 64, 0, 20}, {1100, 900, 64, 5, 300}, 16);
    c.left = 300;
    c.max_scores = true;
    c.launch = Launch::replayed;
  });
  add("e4m3-prompts-terms", [](Case& c) {
    serve(c, {2, 70}, {40, 513}, 1);
    c.softcap = 20;
    c.slopes = Slopes::by_head;
  });
  // Under emulation, the widened keys do not all fit in the workspace.
  all.add("e4m3-prompts-many", DType::bfloat16, {1, 1, 256}, [](Case& c) {
    in_e4m3(c);
    c.heads = 64;
    c.group = 16;
    serve(c, {16, 16, 16, 1, 16}, {1030, 260, 260, 9, 20}, 64);
    c.left = 1020;
  });
}

void add_e4m3_extremes(Catalogue& all) {
  const auto add = [&](const char* name, const Shaper& shape) {
    for (const int64_t queries : {2, 40}) {
      all.in_each_type(name, {queries, 256, 64}, [&](Case& c) {
        in_e4m3(c);
        shape(c);
      });
    }
  };
  // Every code but NaN's, each under a weight of 1.
  add("e4m3-every-value", [](Case& c) {
    c.left = c.right = 0;
    c.v.values = [](const Element& e) {
      const auto code = static_cast<uint8_t>(e.row * 64 + e.head * 128 + e.column);
      return (code & 0x7F) == 0x7F ? 0 : Float8{code}.value();
    };
  });
  add("e4m3-nan", [](Case& c) {
    c.k.values = [](const Element& e) {
      return e.head == 0 && e.row == 9 && e.column == 3 ? std::numeric_limits<float>::quiet_NaN() : e.noise;
    };
    c.v.values = [](const Element& e) {
      return e.row == 8 && e.column == 6 ? std::numeric_limits<float>::quiet_NaN() : e.noise;
    };
  });
  // Queries too large, and too small, for float16.
  for (const float size : {0x1p30F, 0x1p-30F}) {
    all.add("e4m3-query-range", DType::bfloat16, {3, 200, 128}, [&](Case& c) {
      in_e4m3(c);
      c.scale = 0.1 / size;
      c.q.values = [=](const Element& e) { return e.noise * size; };
    });
  }
  // The weights that matter here are below float16's smallest.
  all.add("e4m3-tiny-weights", DType::bfloat16, {1, 300, 64}, [](Case& c) {
    in_e4m3(c);
    c.float32_bias = true;
    c.bias = {"111k", [](const Element& e) { return e.column == 0 ? 0 : -17.0F; }};
    c.v.values = [](const Element& e) { return e.row == 0 ? 0 : 2 + e.noise; };
  });
}

void add_latent(Catalogue& all) {
  for (const bool e4m3 : {false, true}) {
    for (const int64_t heads : {16, 40, 128}) {
      all.add("latent", heads == 40 ? DType::float16 : DType::bfloat16, {1, 1, 576}, [&](Case& c) {
        if (e4m3) in_e4m3(c);
        as_latent(c, heads);
        serve(c, {1, heads == 16 ? 2 : 1, 0}, {heads == 16 ? 530 : 70, 33, 0}, heads == 40 ? 1 : 64);
        c.queries.hint = 2;
      });
    }
    all.in_each_type("latent-prefill", {40, 90, 576}, [&](Case& c) {
      if (e4m3) in_e4m3(c);
      as_latent(c, 2);
      c.causal = true;
    });
    for (const int64_t dim : {272, 512}) {
      all.add("wide-decode", DType::bfloat16, {3, 210, dim}, [&](Case& c) {
        if (e4m3) in_e4m3(c);
        c.heads = 6;
        c.group = 3;
        c.gradients = "";
      });
    }
  }
  all.in_each_type("widest", {35, 50, 576}, [](Case& c) { c.dim_v = 512; });
}

// Enough heads and queries that sm_90 runs its own latent kernel in place of the usual decode kernel.
void add_latent_rows(Catalogue& all) {
  const auto add = [&](const char* name, DType type, int64_t heads, const Shaper& shape) {
    all.add(name, type, {3, 200, 576}, [&](Case& c) {
      as_latent(c, heads);
      shape(c);
    });
  };
  add("latent-step", DType::bfloat16, 32, [](Case& c) {
    serve(c, {1, 2, 0, 1, 19, 1}, {1500, 2, 0, 64, 129, 700}, 16);
    c.launch = Launch::replayed;
  });
  for (const int64_t page : {48, 96, 256}) {
    add("latent-pages", DType::bfloat16, 20,
        [&](Case& c) { serve(c, {1, 1, 3, 1}, {900, 17, 257, 64}, page); });
  }
  add("latent-rising", DType::float16, 32, [](Case& c) {
    c.skv = 700;
    c.q.values = [](const Element& e) { return 0.25F + 0.25F * e.noise; };
    c.k.values = [](const Element& e) { return e.noise + static_cast<float>(e.row) / 256; };
  });
  add("latent-terms", DType::float16, 24, [](Case& c) {
    c.batch = 2;
    c.causal = c.max_scores = true;
    c.left = 130;
    c.softcap = 5;
    c.bias = {"1hqk"};
    c.slopes = Slopes::by_head;
    c.sinks.emplace();
  });
  add("latent-narrower", DType::bfloat16, 20, [](Case& c) {
    c.heads = 40;
    c.dim = 320;
    c.dim_v = 264;
    c.mask = {"b1qk"};
  });
  add("latent-no-keys", DType::bfloat16, 17, [](Case& c) {
    c.batch = 3;
    c.keys.lengths = {0, 200, 0};
  });
}

void add_longest(Catalogue& all) {
  all.add("longest", DType::bfloat16, {1, 131072, 576}, [](Case& c) { as_latent(c, 18); });
  for (const int64_t dim : {128, 576}) {
    all.add("longest", DType::bfloat16, {1, 131072, dim}, [&](Case& c) {
      in_e4m3(c);
      c.heads = c.group = 2;
      if (dim == 576) as_latent(c, 2);
      c.v.values = [](const Element& e) { return 1 + e.noise; };
    });
  }
}

void add_combinations(Catalogue& all) {
  Random& random = all.random();
  for (int index = 0; index < 60; ++index) {
    const Sizes sizes{random.one_in(2) ? random.between(1, 8) : random.between(9, 100),
                      random.between(2, 300), random.pick({19, 32, 64, 64, 96, 128, 128, 256, 320})};
    all.add("combined-" + std::to_string(index), all_types.at(random.pick({0, 0, 1, 1, 2})), sizes,
            [&](Case& c) {
              draw_options(c, random);
              c.e4m3_cache = c.dim <= 256 || random.one_in(2);
              if (c.e4m3_cache) c.descales = random.pick({"", "11", "1g", "bg"});
              c.gradients = "";
              c.max_scores = random.one_in(3);
            });
  }
}

}  // namespace

void add_cache_cases(Catalogue& catalogue) {
  catalogue.family("cache");
  add_e4m3(catalogue);
  add_e4m3_prompts(catalogue);
  add_e4m3_extremes(catalogue);
  add_latent(catalogue);
  add_latent_rows(catalogue);
  add_longest(catalogue);
  add_combinations(catalogue);
}

}  // namespace regard::conformance
