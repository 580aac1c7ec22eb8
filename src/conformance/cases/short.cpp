// Batches of short sequences. One thread block may take several of them in turn, with a bias that they share.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

constexpr std::array half_types{DType::bfloat16, DType::float16};

void add_shapes(Catalogue& all) {
  for (const DType type : half_types) {
    for (const Sizes sizes : {Sizes{49, 49, 32}, {16, 16, 64}, {25, 25, 72}, {33, 20, 128}})
      all.add("batch", type, sizes, [](Case& c) { c.batch = 3; });
  }
  all.add("prompt", DType::bfloat16, {500, 77, 40}, [](Case& c) { c.heads = 1; });
  all.add("windows", DType::float16, {144, 144, 32}, [](Case& c) {
    c.batch = 2;
    c.heads = 1;
    c.bias = {"11qk"};
  });
  all.add("many-windows", DType::bfloat16, {9, 9, 8}, [](Case& c) {
    c.batch = 37;
    c.heads = 3;
    c.bias = {"11qk"};
  });
}

// The mask leaves some queries no key.
void draw_tables(Case& c, Random& random) {
  if (random.one_in(2)) {
    c.bias = {random.pick({"1hqk", "1hqk", "11qk", "bhqk", "b11k"})};
    c.bias.storage = random.pick({Storage::dense, Storage::unaligned, Storage::column_major});
    c.float32_bias = random.one_in(3);
    if (c.bias.axes[0] == 'b') c.gradients = "qkv";
  }
  if (random.one_in(3)) {
    c.mask = {random.pick({"11qk", "b1qk", "b11k", "1hqk"}),
              [](const Element& e) { return e.row % 13 == 3 ? -1 : e.noise + 1; }};
  }
}

void draw_short(Case& c, Random& random) {
  c.batch = random.between(2, 4);
  c.group = random.pick({1, 1, 2, 3});
  c.heads = c.group * random.between(1, 2);
  if (random.one_in(4)) c.dim_v = 8 * random.between(1, 12);
  c.layout = random.pick({REGARD_BSHD, REGARD_BHSD, REGARD_SBHD});
  c.causal = random.one_in(3);
  if (random.one_in(4)) c.left = random.between(0, 30);
  if (random.one_in(3)) c.align = REGARD_ALIGN_TOP_LEFT;
  if (random.one_in(2)) {
    for (int64_t b = 0; b < c.batch; ++b) {
      c.queries.lengths.push_back(random.one_in(6) ? 0 : random.between(1, c.sq));
      c.keys.lengths.push_back(random.one_in(6) ? 0 : random.between(1, c.skv));
    }
  }
  c.dlse = random.one_in(3);
  c.max_scores = random.one_in(4);
  c.gradients = random.pick({"qkvb", "qkvb", "qkvb", "qb", "kv"});
  if (random.one_in(5)) c.sinks.emplace();
  draw_tables(c, random);
}

}  // namespace

void add_short_cases(Catalogue& catalogue) {
  catalogue.family("short");
  add_shapes(catalogue);
  Random& random = catalogue.random();
  for (int n = 0; n < 40; ++n) {
    const Sizes sizes{random.between(1, 70), random.between(1, 100),
                      random.pick({16, 32, 32, 40, 64, 80, 104})};
    catalogue.add("options", half_types.at(n % 2), sizes, [&](Case& c) { draw_short(c, random); });
  }
}

}  // namespace regard::conformance
