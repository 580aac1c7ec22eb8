// 8-bit products: q, k and v in e4m3, and 16-bit inputs that Regard may round.
#include <cmath>

#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

// Adds cases whose inputs are in e4m3, or else in 16 bits with precision 8bit.
class EightBitCases {
 public:
  EightBitCases(Catalogue& all, bool given_in_e4m3) : all_(all), given_in_e4m3_(given_in_e4m3) {}

  void operator()(const char* name, Sizes sizes, const Shaper& shape) {
    all_.add(name, given_in_e4m3_ ? DType::bfloat16 : all_types.at(turn_++ % 2), sizes, [&](Case& c) {
      c.e4m3_queries = c.e4m3_cache = given_in_e4m3_;
      c.eight_bit_precision = !given_in_e4m3_;
      if (given_in_e4m3_) c.descales = "bg";
      shape(c);
    });
  }

  // Each query sees many keys: the few of a causal row near the top would set a loose bound for all.
  void operator()(const char* name, const Shaper& shape) {
    (*this)(name, {all_.edge(), 400 + all_.edge(), fast_dims.at(dim_turn_++ % 3)}, shape);
  }

 private:
  Catalogue& all_;
  bool given_in_e4m3_;
  size_t turn_ = 0, dim_turn_ = 0;
};

Pattern times(float factor) {
  return [factor](const Element& e) { return factor * e.noise; };
}

Pattern around(float mean) {
  return [mean](const Element& e) { return mean + e.noise; };
}

void add_eight_bit_shapes(EightBitCases& add) {
  add("small", {40, 70, 64}, [](Case&) {});
  add("one-key", {70, 1, 128}, [](Case&) {});
  for (const int64_t dim : {32, 64, 80, 96, 128, 192, 256}) add("dim", {200, 330, dim}, [](Case&) {});
  for (const int64_t dim : fast_dims) {
    add("promoted", {130, 2200, dim}, [](Case& c) { c.heads = 1; });
    add("causal", {270, 270, dim}, [](Case& c) { c.causal = true; });
  }
  add("grouped", [](Case& c) {
    c.batch = c.group = 2;
    c.heads = 4;
    c.layout = REGARD_BHSD;
    c.causal = c.max_scores = true;
  });
  add("window", [](Case& c) {
    c.left = 200;
    c.right = 30;
  });
  add("softcap", [](Case& c) { c.softcap = 2; });
  add("sinks", [](Case& c) { c.sinks = around(5); });
  add("sees-nothing", {200, 130, 128}, [](Case& c) { c.causal = true; });
  add("strided", [](Case& c) {
    c.q.storage = c.out = Storage::padded;
    c.k.storage = Storage::transposed;
    c.v.storage = Storage::unaligned;
  });
  add("other-options", [](Case& c) {
    c.bias = {"1h1k"};
    c.blocks = {"11", 80};
    c.dropout = 0.1;
  });
}

// Neither NaN in unused memory nor another sequence may reach a result through a scale or a mean.
void add_eight_bit_batches(EightBitCases& add) {
  const Pattern huge_in_last = [](const Element& e) { return e.batch == 2 ? 50 + 100 * e.noise : e.noise; };
  add("lengths", [](Case& c) {
    c.batch = 3;
    c.queries.lengths = {c.sq, 0, 33};
    c.keys.lengths = {301, 5, c.skv};
  });
  add("packed", [](Case& c) { pack(c, {130, 0, 70, 3}, {300, 7, 515, 0}, 3, 2); });
  add("packed-causal", [](Case& c) {
    pack(c, {140, 61, 200}, {140, 61, 200});
    c.causal = true;
    c.launch = Launch::replayed;
  });
  for (const int64_t page_size : {1, 16, 128})
    add("paged", [&](Case& c) { serve(c, {130, 1, 70}, {500, 333, 200}, page_size); });
  add("neighbour", [&](Case& c) {
    c.k.values = c.v.values = huge_in_last;
    pack(c, {70, 130}, {200, 300});
    c.twin = [](Case& other) { pack(other, {70, 130, 40}, {200, 300, 150}); };
  });
}

void add_eight_bit_values(EightBitCases& add) {
  add("outlier-channels", [](Case& c) {
    c.k.values = [](const Element& e) { return e.column % 29 == 3 ? 20 + 4 * e.noise : e.noise; };
    c.v.values = [](const Element& e) { return e.column == 5 ? 4 * e.noise : e.noise; };
  });
  add("outlier-tokens", [](Case& c) {
    c.q.values = [](const Element& e) { return e.row % 2 == 0 ? e.noise / 16 : e.noise; };
    c.k.values = [](const Element& e) { return e.row == 200 ? 8 * e.noise : e.noise; };
  });
  add("peaked", [](Case& c) { c.q.values = times(8); });
  add("rising", [](Case& c) {
    c.q.values = around(1);
    c.k.values = [](const Element& e) {
      return e.noise + 2 * static_cast<float>(e.row) / static_cast<float>(e.rows);
    };
  });
  add("mean-in-v", [](Case& c) { c.v.values = around(3); });
  add("zeros", [](Case& c) { c.q.values = c.k.values = c.v.values = constant(0); });
  // A sum that is never promoted loses much of the mean.
  add("131072-keys", {20, 131072, 64}, [](Case& c) {
    c.heads = 1;
    c.v.values = around(3);
  });
}

void add_descales(EightBitCases& add) {
  add("no-descales", [](Case& c) { c.descales = ""; });
  for (const char* axes : {"11", "1g", "b1"}) {
    add("descales", {70, 150, 64}, [&](Case& c) {
      c.descales = axes;
      c.batch = 2;
    });
  }
  add("whole-range", [](Case& c) {
    c.q.values = c.k.values = c.v.values = times(140);
    c.descale_values = constant(0x1.4p-7F);
  });
  for (const bool capped : {false, true}) {
    add("signed-descales", {70, 300, 128}, [&](Case& c) {
      c.batch = c.heads = 4;
      c.causal = c.max_scores = true;
      if (capped) c.softcap = 2;
      c.descale_values = [](const Element& e) { return e.noise > 1 ? 0 : e.noise > -0.2F ? -0.75F : 1.25F; };
    });
  }
}

void add_roundings(EightBitCases& add) {
  for (const bool with_sinks : {false, true}) {
    add("mean-in-k", [&](Case& c) {
      c.q.values = around(1);
      c.k.values = around(40);
      c.causal = c.max_scores = with_sinks;
      if (with_sinks)
        c.sinks = [dim = c.dim](const Element&) { return 40 * std::sqrt(static_cast<float>(dim)); };
    });
  }
  for (const float size : {0x1p-10F, 0x1p10F}) {
    add(size < 1 ? "tiny-values" : "huge-values", [&](Case& c) {
      c.q.values = times(1 / size);
      c.k.values = c.v.values = times(size);
    });
  }
  add("negative-scale", [](Case& c) { c.scale = -0.1; });
}

}  // namespace

void add_eight_bit_cases(Catalogue& catalogue) {
  for (const bool given_in_e4m3 : {true, false}) {
    catalogue.family(given_in_e4m3 ? "e4m3" : "8bit");
    EightBitCases add(catalogue, given_in_e4m3);
    add_eight_bit_shapes(add);
    add_eight_bit_batches(add);
    add_eight_bit_values(add);
    (given_in_e4m3 ? add_descales : add_roundings)(add);
  }
}

}  // namespace regard::conformance
