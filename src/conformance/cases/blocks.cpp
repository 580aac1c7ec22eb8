// Block-sparse masks, and relative biases.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

// Adds cases of three blocks of queries by four of keys, where the last of each is partly filled. Each call
// adds one in float32, and one in 16 bits that takes the tuned head dims in turn.
class InTurn {
 public:
  explicit InTurn(Catalogue& all) : all_(all) {}

  void operator()(const char* name, const Shaper& shape) {
    for (const DType type : {all_types.at(turn_ % 2), DType::float32}) {
      const Sizes sizes{all_.random().between(257, 330), all_.random().between(385, 450),
                        type == DType::float32 ? 24 : fast_dims.at(turn_ % 3)};
      all_.add(name, type, sizes, shape);
    }
    ++turn_;
  }

 private:
  Catalogue& all_;
  size_t turn_ = 0;
};

void add_block_lists(Catalogue& all) {
  all.in_each_dim("small", [](Case& c) { c.blocks = {"1h", 80}; }, 130, 150);
  for (const int64_t dim : {32, 64, 96, 128, 192, 256}) {
    all.add("dim", all_types.at(dim / 32 % 2), {384 + dim % 64, 512 - dim % 128, dim},
            [](Case& c) { c.blocks = {"1h"}; });
  }
  InTurn add(all);
  for (const char* axes : {"11", "b1", "bh"}) {
    add("grouped", [&](Case& c) {
      c.blocks = {axes};
      c.batch = c.group = 2;
    });
  }
  add("whole", [](Case& c) { c.blocks = {.axes = "1h", .masked = false}; });
  add("empty-rows", [](Case& c) {
    c.blocks = {"1h", 20};
    c.heads = 3;
    c.sinks = Pattern{};
    c.dlse = c.max_scores = true;
  });
  all.in_each_type("nothing-listed", {130, 140, 64}, [](Case& c) { c.blocks = {"11", 0}; });
  all.in_each_type("few-queries", {3, 1400, 64}, [](Case& c) {
    c.blocks = {"bh", 40};
    c.batch = c.group = 2;
  });
  // More entries in a row, and in a column, than a warp has lanes.
  for (const Sizes sizes : {Sizes{130, 4500, 64}, {4500, 130, 64}}) {
    all.add("long-lists", DType::bfloat16, sizes, [](Case& c) {
      c.blocks = {"11", 95};
      c.heads = 1;
    });
  }
  add("strided", [](Case& c) {
    c.blocks = {.axes = "1h", .storage = c.dim == 24 ? Storage::column_major : Storage::unaligned};
    c.index_type = DType::int64;
    c.index_storage = c.dim == 24 ? Storage::reversed : Storage::spaced;
  });
  for (const Flaw flaw : {Flaw::blocks, Flaw::block_masks}) {
    all.in_each_type(flaw == Flaw::blocks ? "bad-lists" : "bad-masks", {200, 300, 64}, [&](Case& c) {
      c.blocks = {"bh", 100};
      c.batch = 2;
      c.index_type = c.dtype == DType::float16 ? DType::int64 : DType::int32;
      c.flaw = flaw;
    });
  }
}

void add_blocks_with_options(Catalogue& all) {
  InTurn in_turn(all);
  const auto add = [&](const char* name, const Shaper& shape) {
    in_turn(name, [&](Case& c) {
      c.blocks = {"bh", 70};
      shape(c);
    });
  };
  add("causal", [](Case& c) { c.causal = true; });
  add("window", [](Case& c) {
    c.left = 150;
    c.right = 20;
    c.slopes = Slopes::by_head;
  });
  add("bias", [](Case& c) { c.bias = {"1hqk"}; });
  add("mask", [](Case& c) {
    c.mask = {"11qk", [](const Element& e) { return e.noise + 1; }};
    c.bias = {"111k"};
    c.softcap = 5;
  });
  add("dropout", [](Case& c) { c.dropout = 0.2; });
  add("lengths", [](Case& c) {
    c.batch = 3;
    c.queries.lengths = {100, c.sq, 0};
    c.keys.lengths = {c.skv, 129, 5};
  });
  add("packed", [](Case& c) { pack(c, {70, 0, c.sq, 129}, {200, 3, c.skv, 128}, c.dim == 24 ? 3 : 0, 2); });
  add("packed-shared", [](Case& c) {
    c.blocks.axes = "11";
    c.causal = true;
    pack(c, {c.sq, 131, 5}, {c.sq, 131, 5});
  });
  add("paged", [](Case& c) { serve(c, {1, 140}, {500, 300}, 16); });
  add("segments", [&](Case& c) {
    append_runs(c.queries.ids, c.sq, 3, all.random());
    append_runs(c.keys.ids, c.skv, 3, all.random());
  });
  add("replayed", [](Case& c) {
    c.launch = Launch::replayed;
    c.needs = Needs::gpu;
  });
  all.in_each_type("tangents", {140, 260, 64}, [](Case& c) {
    c.blocks = {"1h", 70};
    c.bias = {"11qk"};
    c.tangents = "qkvb";
  });
}

void add_relative_biases(Catalogue& all) {
  all.in_each_dim("plain", [](Case& c) { c.relative_bias = {"1ht"}; });
  for (const char* axes : {"11t", "b1t", "bht", "1h1"}) {
    all.in_each_type("broadcast", {37, 70, 40}, [&](Case& c) {
      c.relative_bias = {axes, {}, c.dtype == DType::float16 ? Storage::spaced : Storage::reversed};
      c.batch = c.group = 2;
      c.dlse = true;
    });
  }
  InTurn in_turn(all);
  const auto add = [&](const char* name, const Shaper& shape) {
    in_turn(name, [&](Case& c) {
      c.relative_bias = {"1ht"};
      shape(c);
    });
  };
  add("causal", [](Case& c) { c.causal = true; });
  add("key-bias", [](Case& c) {
    c.bias = {"1h1k"};
    c.float32_bias = true;
  });
  add("capped", [](Case& c) {
    c.softcap = 3;
    c.slopes = Slopes::by_head;
    c.sinks = Pattern{};
  });
  add("blocks", [](Case& c) {
    c.blocks = {"11"};
    c.bias = {"111k"};
    c.softcap = 20;
  });
  add("hides", [](Case& c) {
    c.relative_bias.values = [](const Element& e) {
      return e.column < 400 || e.noise > 1 ? -infinity : e.noise;
    };
  });
  add("packed", [](Case& c) {
    c.dropout = 0.1;
    pack(c, {70, 0, 150, 1}, {200, 3, 150, 128}, 3, 2);
  });
  for (const int64_t dim : {64, 128}) {
    all.add("blocks-and-key-bias", DType::bfloat16, {300, 400, dim}, [](Case& c) {
      c.relative_bias = {"1ht"};
      c.blocks = {"11", 70};
      c.bias = {"1h1k"};
      c.float32_bias = c.causal = true;
    });
  }
  add("alone", [](Case& c) { c.gradients = "b"; });
  add("paged", [](Case& c) { serve(c, {1, 70}, {300, 200}, 16); });
}

}  // namespace

void add_block_cases(Catalogue& catalogue) {
  catalogue.family("blocks");
  add_block_lists(catalogue);
  add_blocks_with_options(catalogue);
  catalogue.family("relative");
  add_relative_biases(catalogue);
}

}  // namespace regard::conformance
