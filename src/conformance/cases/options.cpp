// Each option by itself.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

constexpr std::array table_shapes{"11qk", "1hqk", "b1qk", "bhqk", "b11k", "1h1k", "111k", "bhq1", "1111"};

void add_windows(Catalogue& all) {
  using Side = std::optional<int64_t>;
  const std::array<std::pair<Side, Side>, 5> windows{{{0, 0}, {17, 5}, {128, 0}, {70, {}}, {{}, 33}}};
  for (const auto& window : windows) {
    all.in_each_dim("window", [&](Case& c) {
      std::tie(c.left, c.right) = window;
      c.align = all.random().pick({REGARD_ALIGN_TOP_LEFT, REGARD_ALIGN_BOTTOM_RIGHT});
    });
  }
  all.in_each_dim(
      "window-skips-tiles",
      [](Case& c) {
        c.heads = 1;
        c.causal = true;
        c.left = 100;
      },
      520, 600);
  for (const int64_t shift : {-70, 31, 1000, -1000}) {
    all.in_each_dim(
        "shift",
        [&](Case& c) {
          c.causal = true;
          c.align = REGARD_ALIGN_SHIFT;
          c.shift = shift;
        },
        130, 130);
  }
}

void add_scores(Catalogue& all) {
  all.in_each_dim("scale", [](Case& c) { c.scale = 0.3; });
  for (const double cap : {1.5, 50.0}) all.in_each_dim("softcap", [&](Case& c) { c.softcap = cap; });
  all.in_each_dim("softcap-saturated", [](Case& c) {
    c.softcap = 5;
    c.scale = 2;
  });
  for (const Slopes slopes : {Slopes::by_head, Slopes::by_batch_and_head}) {
    all.in_each_dim(
        "alibi",
        [&](Case& c) {
          c.batch = 2;
          c.slopes = slopes;
          c.causal = slopes == Slopes::by_head;
        },
        130, 0);
  }
  for (const float mean : {0.0F, 5.0F, 100.0F, -infinity}) {
    all.in_each_dim("sinks", [&](Case& c) {
      c.sinks = [mean](const Element& e) { return mean + e.noise; };
      c.causal = true;
      c.dlse = mean == 5;
    });
  }
}

void add_tables(Catalogue& all) {
  for (const char* axes : table_shapes) {
    all.in_each_dim(
        "bias",
        [&](Case& c) {
          c.batch = 2;
          c.bias = {axes};
          c.float32_bias = all.random().one_in(3);
        },
        72, all.random().pick({136, 192, 200}));
    all.in_each_dim(
        "mask",
        [&](Case& c) {
          c.batch = 2;
          c.mask = {axes, [](const Element& e) { return e.noise + 1; }};
        },
        72, all.random().pick({129, 144, 192}));
  }
  for (const Storage storage : {Storage::dense, Storage::padded, Storage::unaligned, Storage::column_major,
                                Storage::heads_inner, Storage::reversed, Storage::shared_heads}) {
    all.in_each_dim(
        "table-strides",
        [&](Case& c) {
          c.bias = {"1hqk", {}, storage};
          if (all.random().one_in(2)) c.mask = {"1hqk", {}, storage};
        },
        131, 0);
  }
  // The bias is aligned, so that TMA can load it. At head dim 32 there are more tiles than multiprocessors.
  for (const int64_t dim : {32, 64, 128, 192, 256}) {
    all.add("float32-bias-tiles", DType::bfloat16, {200, 276, dim}, [&](Case& c) {
      c.heads = dim == 32 ? 72 : 2;
      c.dim_v = dim == 192 ? 128 : dim;
      c.bias = {"1hqk"};
      c.float32_bias = true;
      c.causal = dim == 128;
      c.batch = dim == 32 ? 1 : 2;
    });
  }
  all.in_each_dim("bias-hides", [](Case& c) {
    c.bias = {"1hqk", [](const Element& e) { return e.noise < 0 || e.row % 9 == 4 ? -infinity : e.noise; }};
  });
  all.in_each_dim("bias-frozen", [](Case& c) {
    c.bias = {"11qk"};
    c.gradients = "qkv";
  });
  // Whole tiles hidden, whole tiles visible, and tiles with a single exception.
  all.in_each_dim(
      "block-mask",
      [](Case& c) {
        c.heads = 1;
        c.mask = {"11qk", [](const Element& e) {
                    const bool visible = (e.row / 128 + e.column / 256) % 2 == 0;
                    return visible != (e.row == 255 && e.column % 256 == 127) ? 1.0F : 0.0F;
                  }};
      },
      300, 528);
  all.in_each_type("triangle", {96, 96, 32}, [](Case& c) {
    c.batch = 6;
    c.heads = 4;
    c.bias = {"1hqk", {}, Storage::heads_inner};
    c.mask = {"b11k", [](const Element& e) { return e.noise + 1; }};
  });
}

void add_dropout(Catalogue& all) {
  for (const double p : {0.1, 0.9, 1.0}) {
    all.in_each_dim("dropout", [&](Case& c) {
      c.dropout = p;
      c.state_on_device = all.random().one_in(2);
    });
  }
  for (const std::array<int64_t, 4>& origin :
       {std::array<int64_t, 4>{3, 5, 256, 4096}, {1, 2, 77, 1'000'003}}) {
    all.in_each_dim("dropout-origin", [&](Case& c) {
      c.dropout = 0.3;
      c.dropout_origin = origin;
    });
  }
}

void add_ragged(Catalogue& all) {
  all.in_each_dim("lengths", [](Case& c) {
    c.batch = 3;
    c.causal = true;
    c.queries.lengths = {c.sq, c.sq / 2, 1};
    c.keys.lengths = {c.skv / 3, c.skv, 2};
  });
  all.in_each_dim("key-lengths", [](Case& c) {
    c.batch = 2;
    c.keys.lengths = {c.skv - 1, c.skv / 2};
  });
  all.in_each_dim("query-lengths", [](Case& c) {
    c.batch = 2;
    c.queries.lengths = {c.sq / 2, c.sq - 1};
  });
  for (const int64_t hint : {0, 300, 1, 64}) {
    all.in_each_dim(hint == 1 || hint == 64 ? "hint-too-small" : "packed", [&](Case& c) {
      pack(c, {3, c.sq, 70}, {9, c.skv, 70});
      c.causal = all.random().one_in(2);
      c.queries.hint = c.keys.hint = hint;
    });
  }
  all.in_each_dim("many-sequences", [&](Case& c) {
    std::vector<int64_t> lengths(300);
    for (int64_t& length : lengths) length = all.random().between(0, 6);
    pack(c, lengths, lengths);
    c.heads = 1;
    c.causal = true;
  });
}

void add_segments(Catalogue& all) {
  for (const int64_t runs : {2, 5, 60}) {
    all.in_each_dim(
        "segments",
        [&](Case& c) {
          c.batch = 2;
          c.heads = 1;
          c.causal = runs != 5;
          for (int64_t b = 0; b < c.batch; ++b) append_runs(c.queries.ids, c.sq, runs, all.random());
          c.keys.ids = c.queries.ids;
        },
        300, 300);
  }
  // Forward packs a group's heads into one tile, which then spans fewer tokens.
  for (const int64_t group : {3, 8}) {
    all.in_each_dim(
        "grouped-segments",
        [&](Case& c) {
          c.heads = c.group = group;
          c.causal = group == 8;
          c.sinks = Pattern{};
          append_runs(c.queries.ids, c.sq, 4, all.random());
          c.keys.ids = c.queries.ids;
        },
        300, 300);
  }
  for (const bool positions : {false, true}) {
    all.in_each_dim("scattered-segments", [&](Case& c) {
      scatter_segments(c.queries, c.sq, all.random());
      scatter_segments(c.keys, c.skv, all.random());
      c.causal = positions;
      c.align = REGARD_ALIGN_DEFAULT;
      if (!positions) c.queries.positions = c.keys.positions = {};
    });
  }
}

// Rows so long that most tiles are skipped, though the keys that a query sees are no single interval.
void add_sparse_rows(Catalogue& all) {
  using Place = std::pair<int64_t, int64_t>;  // a token's id and position
  const std::array<Place (*)(int64_t), 4> layouts{
      [](int64_t n) { return Place{1, n}; }, [](int64_t n) { return Place{1, -n}; },
      [](int64_t n) { return Place{1, n * 331 % 900}; }, [](int64_t n) { return Place{n / 50 % 9, n % 50}; }};
  for (const auto place_of : layouts) {
    all.in_each_dim(
        "sparse-positions",
        [&](Case& c) {
          c.heads = 1;
          c.left = 32;
          c.right = 0;
          c.align = REGARD_ALIGN_DEFAULT;
          for (int64_t n = 0; n < c.sq; ++n) {
            c.queries.ids.push_back(place_of(n).first);
            c.queries.positions.push_back(place_of(n).second);
          }
          c.keys = c.queries;
          c.repeats = 2;
        },
        900, 900);
  }
  for (const char* axes : {"111k", "bh1k", "bhq1"}) {
    all.in_each_dim(
        "sparse-mask",
        [&](Case& c) {
          c.batch = c.group = 2;
          c.causal = c.dim == 128;
          c.mask = {axes, [](const Element& e) { return e.noise - 2.5F; }};
          c.repeats = 2;
        },
        300, 1000);
  }
}

void add_bad_indices(Catalogue& all) {
  for (const Flaw flaw : {Flaw::lengths, Flaw::offsets, Flaw::pages, Flaw::segments}) {
    for (const int64_t sq : {2, 130}) {
      constexpr std::array names{"", "", "bad-lengths", "bad-offsets", "bad-pages", "bad-segments"};
      if (flaw == Flaw::segments && sq == 2) continue;
      all.in_each_dim(
          names.at(static_cast<size_t>(flaw)),
          [&](Case& c) {
            c.flaw = flaw;
            c.batch = 5;
            c.causal = true;
            c.index_type = all.random().pick({DType::int32, DType::int64});
            c.queries.lengths.assign(c.batch, c.sq);
            c.keys.lengths.assign(c.batch, c.skv);
            if (flaw == Flaw::pages) c.page_size = all.random().pick({3, 64});
            if (flaw == Flaw::offsets) pack(c, std::vector(c.queries.lengths), std::vector(c.keys.lengths));
            if (flaw == Flaw::segments) c.queries.ids.assign(c.batch * c.sq, 1);
            if (flaw == Flaw::segments) c.keys.ids.assign(c.batch * c.skv, 1);
            if (all.random().one_in(3)) c.bias = {"1hqk"};
          },
          sq, 192);
    }
  }
}

}  // namespace

void add_option_cases(Catalogue& catalogue) {
  catalogue.family("option");
  add_windows(catalogue);
  add_scores(catalogue);
  add_tables(catalogue);
  add_dropout(catalogue);
  add_ragged(catalogue);
  add_segments(catalogue);
  add_sparse_rows(catalogue);
  add_bad_indices(catalogue);
}

}  // namespace regard::conformance
