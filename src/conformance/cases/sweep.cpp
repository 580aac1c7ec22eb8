// Options in seeded combinations.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

constexpr int sweep_size = 240;

std::vector<int64_t> draw_lengths(Random& random, int64_t batch, int64_t most) {
  std::vector<int64_t> lengths{most};  // so that something is left to compare
  while (std::ssize(lengths) < batch) lengths.push_back(random.one_in(6) ? 0 : random.between(1, most));
  random.shuffle(lengths);
  return lengths;
}

void draw_shape(Case& spec, Random& random, bool may_have_pages) {
  spec.batch = random.between(1, 3);
  spec.group = random.pick({1, 1, 2, 3});
  spec.heads = spec.group == 1 ? 2 : spec.group * random.between(1, 2);
  if (random.one_in(6)) spec.dim_v = random.pick({16, 64, 128});
  spec.layout = random.pick({REGARD_BSHD, REGARD_BHSD, REGARD_SBHD});
  spec.index_type = random.pick({DType::int32, DType::int64});
  spec.index_storage = random.pick({Storage::dense, Storage::dense, Storage::spaced, Storage::reversed});

  if (may_have_pages && random.one_in(8)) spec.page_size = random.pick({1, 5, 16, 128});
  const auto queries = draw_lengths(random, spec.batch, spec.sq);
  const auto keys = draw_lengths(random, spec.batch, spec.skv);
  if (spec.page_size != 0) spec.skv = round_up(spec.skv, spec.page_size);
  if (random.one_in(4)) {
    const int64_t gap = random.pick({0, 0, 3});
    pack(spec, queries, keys, gap, random.between(0, 2));
    return;
  }
  if (random.one_in(4)) spec.queries.lengths = queries;
  if (random.one_in(4) || spec.page_size != 0) spec.keys.lengths = keys;
}

std::string draw_axes(const Case& spec, Random& random) {
  std::string axes = "bhqk";
  for (const int axis : {0, 1}) {
    if (random.one_in(2)) axes[axis] = '1';
  }
  if (random.one_in(4)) axes[2] = '1';
  // One row for all sequences could be taken for a table over the packed tokens, which is refused.
  if (spec.packed() && (axes[2] == '1' || spec.longest_queries() == 1)) axes[0] = 'b';
  return axes;
}

void draw_segments(Case& spec, Random& random) {
  if (random.one_in(3)) {
    scatter_segments(spec.queries, spec.batch * spec.longest_queries(), random);
    scatter_segments(spec.keys, spec.batch * spec.longest_keys(), random);
    spec.align = REGARD_ALIGN_TOP_LEFT;
    spec.shift = 0;
    return;
  }
  for (int64_t b = 0; b < spec.batch; ++b) {
    append_runs(spec.queries.ids, spec.longest_queries(), 3, random);
    append_runs(spec.keys.ids, spec.longest_keys(), 3, random);
  }
}

void draw_visibility(Case& spec, Random& random) {
  spec.causal = random.one_in(2);
  if (random.one_in(4)) spec.left = random.between(0, 140);
  if (random.one_in(6)) spec.right = random.between(0, 140);
  spec.align = random.pick(
      {REGARD_ALIGN_BOTTOM_RIGHT, REGARD_ALIGN_BOTTOM_RIGHT, REGARD_ALIGN_TOP_LEFT, REGARD_ALIGN_SHIFT});
  if (spec.align == REGARD_ALIGN_SHIFT) spec.shift = random.between(-20, 70);
  if (random.one_in(4)) spec.mask = {draw_axes(spec, random), [](const Element& e) { return e.noise + 1; }};
  if (random.one_in(5)) draw_segments(spec, random);
}

void draw_scores(Case& spec, Random& random) {
  if (random.one_in(5)) spec.scale = random.pick({-0.125, 0.05, 0.2});
  if (random.one_in(4)) spec.softcap = random.pick({1.0, 30.0});
  if (random.one_in(3))
    spec.bias = {draw_axes(spec, random), {}, random.pick({Storage::dense, Storage::padded})};
  spec.float32_bias = random.one_in(3);
  if (random.one_in(4)) spec.slopes = random.pick({Slopes::by_head, Slopes::by_batch_and_head});
  if (random.one_in(4)) spec.sinks = [](const Element& e) { return 2 + e.noise; };
  if (random.one_in(4)) spec.dropout = random.pick({0.1, 0.5});
  spec.state_on_device = spec.dropout > 0 && random.one_in(2);
  if (random.one_in(3)) {
    for (int64_t& origin : spec.dropout_origin) origin = random.between(0, 300);
  }
}

// Most cases keep to what the fastest kernels take.
void draw_tensors(Case& spec, Random& random) {
  const auto last = static_cast<int64_t>(random.one_in(5) ? Storage::shared_heads : Storage::padded);
  for (Storage* storage :
       {&spec.q.storage, &spec.k.storage, &spec.v.storage, &spec.dout.storage, &spec.out}) {
    if (random.one_in(3)) *storage = static_cast<Storage>(random.between(0, last));
  }
  spec.dlse = random.one_in(3);
  if (random.one_in(4)) std::erase_if(spec.gradients, [&](char) { return random.one_in(2); });
}

}  // namespace

void draw_options(Case& spec, Random& random, bool may_have_pages) {
  draw_shape(spec, random, may_have_pages);
  draw_visibility(spec, random);
  draw_scores(spec, random);
  draw_tensors(spec, random);
}

void add_sweep(Catalogue& catalogue) {
  catalogue.family("sweep");
  Random& random = catalogue.random();
  const auto length = [&] { return random.one_in(3) ? catalogue.edge() : random.between(2, 150); };
  for (int index = 0; index < sweep_size; ++index) {
    const DType type = all_types.at(random.pick({0, 0, 1, 1, 2}));
    const Sizes sizes{random.one_in(8) ? random.between(1, 8) : length(), length(),
                      random.pick({19, 32, 40, 64, 64, 96, 128, 128, 192, 256})};
    catalogue.add(std::to_string(index), type, sizes, [&](Case& spec) {
      draw_options(spec, random);
      spec.max_scores = index % 3 == 0;
    });
  }
}

}  // namespace regard::conformance
