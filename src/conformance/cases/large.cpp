// Sizes at which a 32-bit index, counter or grid overflows.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

void add_far_rows(Catalogue& all) {
  // One operand and its result at a time, since each spans 4 GB.
  const std::array<Shaper, 4> operands{
      [](Case& c) { c.q.storage = Storage::far; }, [](Case& c) { c.k.storage = Storage::far; },
      [](Case& c) { c.v.storage = Storage::far; }, [](Case& c) { c.out = c.dout.storage = Storage::far; }};
  for (const Shaper& spread_out : operands) all.add("far-tokens", DType::bfloat16, {3, 3, 64}, spread_out);
}

}  // namespace

void add_large_cases(Catalogue& catalogue) {
  catalogue.family("large");
  catalogue.add("scratch", DType::bfloat16, {1, 1, 128}, [](Case& c) {
    c.batch = 8300;
    c.heads = 16;
    c.sampled = true;
  });
  add_far_rows(catalogue);
  catalogue.add("dense-mask", DType::float16, {46400, 46400, 16}, [](Case& c) {
    c.heads = 1;
    c.mask = {"11qk"};
    c.sampled = true;
  });
  for (const bool many_heads : {false, true}) {
    catalogue.add("grid-limit", many_heads ? DType::bfloat16 : DType::float16, {4, 4, 64}, [&](Case& c) {
      c.batch = many_heads ? 1 : 65536;
      c.heads = many_heads ? 65536 : 1;
      c.bias = {"1hqk"};
    });
  }
  catalogue.add("dropout-counter", DType::bfloat16, {1024, 1024, 16}, [](Case& c) {
    c.batch = 17;
    c.heads = 241;
    c.dropout = 0.5;
    c.q.values = c.k.values = constant(0);
    c.v.values = [](const Element& e) { return noise_from(mix(e.row, e.column)); };
    c.sampled = true;
  });
}

}  // namespace regard::conformance
