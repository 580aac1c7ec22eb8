// Forward mode and the second pass.
#include <cmath>

#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

void add_plain_tangents(Catalogue& all) {
  all.in_each_dim("plain", [](Case& c) { c.tangents = "qkv"; });
  for (const char* one : {"q", "k", "v", "b", "s"}) {
    all.in_each_type("one-input", {37, 70, 40}, [&](Case& c) {
      c.tangents = one;
      c.bias = {"1hqk"};
      c.sinks = Pattern{};
      c.softcap = 2;
      c.dlse = true;
    });
  }
  for (const char* axes : {"b11k", "1hq1", "1111"}) {
    all.in_each_type("broadcast-bias", {70, 37, 32}, [&](Case& c) {
      c.tangents = "qkvbs";
      c.batch = 2;
      c.bias = {axes};
      c.sinks = Pattern{};
      c.dlse = true;
    });
  }
  all.in_each_type("one-key", {20, 1, 64}, [](Case& c) { c.tangents = "qkv"; });
  all.in_each_type("sees-nothing", {90, 30, 64}, [](Case& c) {
    c.tangents = "qkvs";
    c.causal = c.dlse = true;
    if (c.dtype == DType::float16) c.sinks = Pattern{};
  });
}

void add_tangents_with_outputs(Catalogue& all) {
  const std::array<Shaper, 4> shapes{[](Case& c) { c.gradients = "qkv"; },
                                     [](Case& c) {
                                       c.causal = true;
                                       c.group = 2;
                                     },
                                     [](Case& c) {
                                       c.sinks = Pattern{};
                                       c.tangents = "qkvs";
                                       c.max_scores = true;
                                     },
                                     [](Case& c) { pack(c, {70, 0, 131, 5}, {200, 3, 129, 0}, 3, 2); }};
  for (const Shaper& shape : shapes) {
    for (const int64_t dim : {64, 128}) {
      all.add("with-outputs", all_types.at(dim / 128), {all.edge(), all.edge(), dim}, [&](Case& c) {
        c.tangents = "qkv";
        c.tangent_writes_outputs = true;
        c.gradients = "";
        shape(c);
      });
    }
  }
}

void add_hard_tangents(Catalogue& all) {
  // A row's scores all move together, which changes no weight.
  all.in_each_dim("large-mean", [](Case& c) {
    c.tangents = "qkb";
    c.bias = {"11qk", constant(0)};
    c.key_tangents = [](const Element& e) { return 30 + e.noise; };
  });
  // The mean of the first keys is no guide to that of the last, which have the weight.
  all.in_each_type("drifting-mean", {30, 700, 64}, [](Case& c) {
    c.tangents = "b";
    c.float32_bias = true;
    c.bias = {"111k", [](const Element& e) { return std::floor(static_cast<float>(e.column) / 100) * 4; }};
    c.key_tangents = [](const Element& e) {
      return std::floor(static_cast<float>(e.column) / 100) * 20 + e.noise;
    };
  });
  all.in_each_type("huge-bias", {40, 100, 64}, [](Case& c) {
    c.tangents = "qkv";
    c.float32_bias = true;
    c.bias = {"11q1", [](const Element& e) { return e.row % 2 == 0 ? -1e9F : 0; }};
  });
}

void add_tangent_combinations(Catalogue& all) {
  Random& random = all.random();
  for (int index = 0; index < 80; ++index) {
    const Sizes sizes{random.one_in(8) ? random.between(1, 8) : random.between(2, 140),
                      random.between(2, 200), random.pick({19, 32, 40, 64, 64, 96, 128, 136})};
    all.add("combined-" + std::to_string(index), all_types.at(random.pick({0, 0, 1, 1, 2})), sizes,
            [&](Case& c) {
              draw_options(c, random, false);
              c.tangents = random.pick({"qkvbs", "qkvbs", "qkvbs", "qvs", "kb"});
            });
  }
}

}  // namespace

void add_tangent_cases(Catalogue& catalogue) {
  catalogue.family("tangent");
  add_plain_tangents(catalogue);
  add_hard_tangents(catalogue);
  add_tangent_combinations(catalogue);
  add_tangents_with_outputs(catalogue);
}

}  // namespace regard::conformance
