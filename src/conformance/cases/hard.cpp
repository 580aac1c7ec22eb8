// Kinds of input that have broken other attention libraries, and that Gaussian data misses.
#include <cmath>
#include <limits>

#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

float identity(const Element& e) { return e.row % e.columns == e.column ? 1 : 0; }

float lowest_of(DType type) {
  if (type == DType::float16) return -65504;
  return type == DType::bfloat16 ? BFloat16{0xFF7F}.value() : std::numeric_limits<float>::lowest();
}

// Every score is within a few units of `centre`.
void centre_scores(Case& spec, float centre) {
  const float size = std::sqrt(std::abs(centre) / std::sqrt(static_cast<float>(spec.dim)));
  spec.q.values = [size](const Element& e) { return size + e.noise / size; };
  spec.k.values = [=](const Element& e) { return std::copysign(size, centre) + e.noise / size; };
}

void bias_some_rows(Case& spec, float value) {
  spec.bias = {"1hqk", [value](const Element& e) { return e.row % 37 == 2 ? value : e.noise; }};
}

void add_hidden_keys(Catalogue& all) {
  all.everywhere("masked-row", {6, 10, 8}, [](Case& c) {
    c.mask = {"11qk", [](const Element& e) { return e.row % 61 == 3 ? -1 : e.noise + 1; }};
    c.dlse = true;
  });
  all.everywhere("more-queries-than-keys", {5, 2, 16}, [](Case& c) {
    c.causal = true;
    if (c.sq <= c.skv) c.sq = c.skv + 130;
  });
  all.everywhere("first-tiles-hidden", {12, 640, 16}, [](Case& c) {
    c.heads = 1;
    c.skv = 640;
    centre_scores(c, -200);
    c.mask = {"111k", [](const Element& e) { return e.column >= e.columns - 10 ? 1.0F : 0.0F; }};
  });
  all.everywhere("mask-by-batch", {7, 7, 8}, [](Case& c) {
    c.batch = 2;
    c.heads = 1;
    c.causal = true;
    c.mask = {"b11k", [](const Element& e) { return e.column >= e.batch * e.columns * 3 / 7 ? 1.0F : 0.0F; }};
  });
  all.everywhere("window-ends", {6, 6, 6}, [](Case& c) {
    c.skv = c.sq;
    c.left = c.sq == 6 ? 3 : c.sq / 2;
    c.right = 0;
    c.q.values = constant(0);
    c.v.values = identity;
  });
  all.everywhere("huge-window", {8, 2, 16}, [](Case& c) {
    c.left = 1;
    c.right = c.dtype == DType::float16 ? INT64_MAX : INT32_MAX;
  });
}

void add_extreme_scores(Catalogue& all) {
  all.everywhere("lowest-bias", {6, 10, 8}, [](Case& c) { bias_some_rows(c, lowest_of(c.dtype)); });
  all.everywhere("bias-1e9", {6, 10, 8}, [](Case& c) {
    c.float32_bias = true;
    bias_some_rows(c, -1e9F);
  });
  all.everywhere("huge-bias", {6, 10, 8},
                 [](Case& c) { bias_some_rows(c, c.dtype == DType::float16 ? -0x1p15F : -0x1p27F); });
  all.everywhere("float32-bias", {32, 32, 16}, [](Case& c) {
    c.batch = 2;
    c.heads = c.dim == 16 ? 4 : 1;
    c.float32_bias = true;
    c.bias = {"bhqk"};
  });
  all.everywhere("huge-score", {1, 1, 64}, [](Case& c) {
    c.skv = 1;
    c.q.values = c.k.values = constant(c.dtype == DType::float16 ? 2080 : 133120);
    c.v.values = c.dtype == DType::float16 ? Pattern{} : c.q.values;
  });
  all.everywhere("low-scores", {64, 64, 32}, [](Case& c) { centre_scores(c, -120); });
  all.in_each_dim("low-scores", [](Case& c) { centre_scores(c, -120); }, 1, 128);
  all.everywhere("lowest-score", {1, 1, 128}, [](Case& c) {
    c.skv = 1;
    c.q.values = constant(64);
    c.k.values = constant(-64);
  });
  for (const double scale : {0.0, -0.1}) {
    all.everywhere(scale == 0 ? "zero-scale" : "negative-scale", {3, 3, 16}, [&](Case& c) {
      c.causal = true;
      c.scale = scale;
    });
  }
  all.everywhere("truncation", {64, 1024, 32}, [](Case& c) {
    c.heads = 1;
    c.skv = 1024;
    c.gradients = "";
    c.v.values = [](const Element& e) { return 1.5F + std::erf(e.noise / std::sqrt(2.0F)) / 2; };
    c.unbiased = c.dtype != DType::float32;
  });
}

// An error in tanh is multiplied by the cap.
void add_large_caps(Catalogue& all) {
  for (const float cap : {60.0F, 100.0F, 1000.0F}) {
    for (const bool decode : {false, true}) {
      const Shaper capped = [&](Case& c) {
        c.softcap = cap;
        c.causal = true;
        if (decode) c.heads = c.group = 4;
      };
      const int64_t sq = decode ? 2 : 0;
      const int64_t skv = decode ? 700 : 0;
      const Shaper close_together = [&](Case& c) {
        capped(c);
        centre_scores(c, cap);
      };
      const Shaper far_apart = [&](Case& c) {
        capped(c);
        c.scale = cap / std::sqrt(c.dim);
      };
      all.in_each_dim("softcap-close-scores", close_together, sq, skv);
      all.in_each_dim("softcap-spread-scores", far_apart, sq, skv);
    }
  }
}

void add_nans(Catalogue& all) {
  const auto one_nan = [](const Element& e) {
    return e.batch == 0 && e.head == 1 && e.row == e.rows / 2 && e.column == 3 ? not_a_number : e.noise;
  };
  all.everywhere("nan-query", {6, 10, 8}, [&](Case& c) { c.q.values = one_nan; });
  all.in_each_dim("nan-key", [&](Case& c) { c.k.values = one_nan; });
  all.in_each_dim("nan-value", [&](Case& c) { c.v.values = one_nan; });
  all.in_each_dim("nan-in-next-sequence", [](Case& c) {
    pack(c, {c.sq, 40}, {c.skv, 40});
    c.q.values = c.k.values =
        c.v.values = [](const Element& e) { return e.batch == 1 ? not_a_number : e.noise; };
  });
  const Shaper cleared = [](Case& c) { c.poisoned = false; };
  all.everywhere("nan-past-length", {3, 3, 16}, [&](Case& c) {
    c.batch = 2;
    c.queries.lengths = {c.sq, c.sq - 1};
    c.keys.lengths = {c.skv / 3, c.skv};
    c.dlse = true;
    c.twin = cleared;
  });
  all.everywhere("nan-in-page", {2, 16, 16}, [&](Case& c) {
    c.page_size = c.skv == 16 ? 4 : 32;
    c.keys.lengths = {c.skv - 3};
    c.twin = cleared;
  });
}

void add_packing(Catalogue& all) {
  all.in_each_type("past-last-offset", {0, 0, 16},
                   [](Case& c) { pack(c, {144, 288, 512}, {144, 288, 512}, 0, 2); });
  all.everywhere("past-last-offset", {4, 5, 8},
                 [](Case& c) { pack(c, {14, c.sq}, {14, c.skv}, 0, c.sq / 2); });
  all.in_each_dim("before-first-offset", [](Case& c) {
    pack(c, {c.sq, 9}, {c.skv, 9});
    c.queries.offsets[0] = c.keys.offsets[0] = 5;
  });
  all.in_each_type("empty-sequences", {0, 0, 16}, [](Case& c) {
    c.heads = 1;
    pack(c, {0, 0, 1023}, {0, 1, 2045});
  });
  all.everywhere("empty-sequences", {1, 1, 32}, [](Case& c) {
    if (c.sq == 1)
      pack(c, {0, 0, 0, 1}, {0, 0, 0, 1});
    else
      pack(c, {0, 0, c.sq, 70, 0}, {0, 70, c.skv, 0, 0});
  });
  all.everywhere("gaps", {3, 3, 16}, [](Case& c) {
    pack(c, {2, c.sq, 1}, {2, c.skv, 1}, c.sq == 3 ? 1 : 67);
    c.causal = true;
    c.sinks = c.dtype == DType::float16 ? std::optional(Pattern{}) : std::nullopt;
  });
  all.everywhere("strided-offsets", {5, 6, 16}, [&](Case& c) {
    pack(c, {c.sq, 3}, {c.skv, 4}, all.random().between(0, 1));
    c.index_type = all.random().pick({DType::int32, DType::int64});
    c.index_storage = Storage::spaced;
  });
  all.everywhere("cross-segments", {4, 5, 16}, [](Case& c) {
    for (int64_t i = 0; i < c.sq; ++i) c.queries.ids.push_back(i < c.sq / 2 ? 1 : 2);
    for (int64_t j = 0; j < c.skv; ++j) c.keys.ids.push_back(j < c.skv * 3 / 5 ? 1 : 2);
    c.causal = true;
    c.align = c.sq == 4 || c.dtype != DType::float16 ? REGARD_ALIGN_TOP_LEFT : REGARD_ALIGN_BOTTOM_RIGHT;
  });
}

void add_memory(Catalogue& all) {
  all.everywhere("unaligned", {5, 7, 8}, [](Case& c) {
    c.q.storage = c.k.storage = c.v.storage = c.dout.storage = c.out = Storage::unaligned;
  });
  // The same shapes twice, to catch a plan that is cached by shape alone.
  for (const int64_t dim : {6, 64, 128, 256}) {
    const Sizes sizes{all.edge(), all.edge(), dim};
    all.in_each_type("mixed-layouts", sizes, [](Case& c) {
      c.k.storage = Storage::shared_heads;
      c.v.storage = c.dim == 128 ? Storage::column_major : Storage::transposed;
    });
    all.in_each_type("mixed-layouts", sizes, [](Case& c) {
      c.q.storage = c.out = Storage::transposed;
      c.k.storage = c.dout.storage = Storage::padded;
    });
  }
  all.everywhere("gradient-of-sum", {5, 7, 8}, [](Case& c) { c.dout = {constant(1), Storage::broadcast}; });
  all.in_each_type("more-values-than-keys", {4, 5, 64}, [](Case& c) { c.flaw = Flaw::extra_value; });
  all.everywhere("only-bias-learns", {8, 8, 16}, [](Case& c) {
    c.batch = 2;
    c.bias = {"1hqk"};
    c.gradients = "b";
  });
  for (const bool many_heads : {false, true}) {
    all.add("grid-limit", many_heads ? DType::float16 : DType::bfloat16, {4, 4, 8}, [&](Case& c) {
      c.batch = many_heads ? 1 : 65536;
      c.heads = many_heads ? 65536 : 1;
      c.bias = {"1hqk"};
      c.needs = Needs::gpu;
    });
  }
}

void add_state(Catalogue& all) {
  const Shaper shows_mask = [](Case& c) {
    c.dropout = 0.5;
    c.state_on_device = true;
    c.v.values = c.dout.values = identity;
  };
  all.everywhere("dropout-recomputed", {16, 16, 16}, shows_mask);
  all.in_each_dim("dropout-replayed", [&](Case& c) {
    shows_mask(c);
    c.launch = Launch::replayed;
    c.needs = Needs::gpu;
  });
  all.in_each_dim(
      "deterministic",
      [](Case& c) {
        c.group = 2;
        c.bias = {c.dim == 128 ? "" : "11qk"};
        c.repeats = 30;
        c.needs = Needs::gpu;
      },
      260, 650);
  all.in_each_dim("thread-count", [](Case& c) {
    c.batch = c.group = 2;
    c.causal = true;
    c.bias = {c.dim == 128 ? "" : "11qk"};
    c.sinks = Pattern{};
    c.repeats = 2;
  });
  all.in_each_dim(
      "thread-count",
      [](Case& c) {
        c.heads = 1;
        c.repeats = 2;
      },
      2, 2500);
  all.in_each_dim("other-stream", [](Case& c) {
    c.launch = Launch::late_stream;
    c.needs = Needs::gpu;
  });
  all.in_each_type("second-gpu", {130, 130, 64}, [](Case& c) { c.needs = Needs::second_gpu; });
}

}  // namespace

void add_hard_cases(Catalogue& catalogue) {
  catalogue.family("hard");
  add_hidden_keys(catalogue);
  add_extreme_scores(catalogue);
  add_large_caps(catalogue);
  add_nans(catalogue);
  add_packing(catalogue);
  add_memory(catalogue);
  add_state(catalogue);
}

}  // namespace regard::conformance
