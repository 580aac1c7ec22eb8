#include "conformance/cases/catalogue.hpp"

#include <algorithm>

namespace regard::conformance {

// Each family draws from its own stream, so that adding a case leaves the other families as they were.
void Catalogue::family(const std::string& name) {
  family_ = name;
  random_ = Random(mix(seed_, name));
}

int64_t Catalogue::edge() {
  const int64_t tiles = random_.between(1, 4);
  return 64 * tiles + random_.between(-1, 1);
}

void Catalogue::add(const std::string& name, DType type, Sizes sizes, const Shaper& shape) {
  Case spec{.kind = family_ + '/' + name, .dtype = type, .sq = sizes.sq, .skv = sizes.skv, .dim = sizes.dim};
  shape(spec);
  spec.seed = mix(seed_, name_of(spec));
  cases_.push_back(std::move(spec));
}

void Catalogue::in_each_type(const std::string& name, Sizes sizes, const Shaper& shape) {
  for (const DType type : all_types) add(name, type, sizes, shape);
}

void Catalogue::in_each_dim(const std::string& name, const Shaper& shape, int64_t sq, int64_t skv) {
  const auto sizes = [&](int64_t dim) { return Sizes{sq != 0 ? sq : edge(), skv != 0 ? skv : edge(), dim}; };
  int64_t turn = random_.between(0, 1);
  for (const int64_t dim : fast_dims) add(name, all_types.at(turn++ % 2), sizes(dim), shape);
  add(name, DType::float32, sizes(random_.pick({24, 64, 128})), shape);
}

void Catalogue::everywhere(const std::string& name, Sizes small, const Shaper& shape) {
  in_each_type(name, small, shape);
  for (const int64_t dim : fast_dims) {
    for (const DType type : all_types) add(name, type, {edge(), edge(), dim}, shape);
  }
}

Pattern constant(float value) {
  return [value](const Element&) { return value; };
}

void pack(Case& spec, const std::vector<int64_t>& queries, const std::vector<int64_t>& keys, int64_t gap,
          int64_t tail) {
  const auto pack_side = [&](Tokens& tokens, const std::vector<int64_t>& lengths) {
    tokens.offsets = {0};
    for (const int64_t length : lengths) tokens.offsets.push_back(tokens.offsets.back() + length + gap);
    tokens.lengths = gap != 0 ? lengths : std::vector<int64_t>{};
    return tokens.offsets.back() + tail;
  };
  spec.layout = REGARD_THD;
  spec.batch = std::ssize(queries);
  spec.sq = pack_side(spec.queries, queries);
  if (spec.page_size == 0) {
    spec.skv = pack_side(spec.keys, keys);
  } else {
    spec.keys.lengths = keys;
  }
}

void serve(Case& spec, const std::vector<int64_t>& queries, const std::vector<int64_t>& keys,
           int64_t page_size) {
  spec.causal = true;
  spec.gradients = "";
  spec.page_size = page_size;
  spec.skv = std::ranges::max(keys);
  pack(spec, queries, keys, 0, 3);
}

void append_runs(std::vector<int64_t>& ids, int64_t length, int64_t count, Random& random) {
  const int64_t used = random.one_in(2) ? length : length - random.between(0, length / 4);
  std::vector<int64_t> ends{used};
  for (int64_t run = 1; run < count; ++run) ends.push_back(random.between(0, used));
  std::ranges::sort(ends);
  for (int64_t index = 0; index < length; ++index) {
    const int64_t run = std::ranges::upper_bound(ends, index) - ends.begin();
    // Ids need be neither small, nor positive, nor in order.
    ids.push_back(run == count ? 0 : (run + 1) * (run % 2 == 0 ? 1'000'003 : -7));
  }
}

void scatter_segments(Tokens& tokens, int64_t count, Random& random) {
  for (int64_t index = 0; index < count; ++index) {
    tokens.ids.push_back(random.pick({0, 1, 1, 1, 2, 2, 9}));
    tokens.positions.push_back(random.between(0, 60));
  }
}

}  // namespace regard::conformance
