// Score functions. A GPU may compile each text for each type and head dim, so there are few of those.
#include "conformance/cases/catalogue.hpp"

namespace regard::conformance {
namespace {

using Term = Formula::Term;

// Braces, unlike a call's arguments, are evaluated in order, so every compiler makes the same text.
Term node(Formula& f, std::string_view operation, std::array<Term, 3> of) {
  return f(operation, of[0], of[1], of[2]);
}

// Each makes an index from the batch, head, query and key. Some lie beyond the tensors that they index.
using IndexRecipe = Term (*)(Formula& f);
constexpr IndexRecipe index_recipes[] = {
    [](Formula& f) { return node(f, "add", {f("head"), node(f, "multiply", {f("batch"), f.integer(3)})}); },
    [](Formula& f) { return f("load_integer", f("key")); },
    [](Formula& f) {
      return node(f, "floor_divide", {node(f, "subtract", {f("query"), f("key")}), f.integer(-7)});
    },
    [](Formula& f) {
      return node(f, "remainder", {node(f, "subtract", {f("key"), f("query")}), f.integer(11)});
    },
    [](Formula& f) {
      return node(f, "bit_and", {node(f, "bit_xor", {f("query"), f("key")}), f.integer(31)});
    },
    [](Formula& f) {
      return node(f, "bit_or", {f("head"), node(f, "minimum", {f("query"), f.integer(20)})});
    },
    [](Formula& f) { return node(f, "maximum", {f("absolute", f("load_integer", f("query"))), f("head")}); },
    [](Formula& f) { return node(f, "remainder", {f("key"), f("load_integer", f("query"))}); },
    [](Formula& f) { return f("to_integer", node(f, "multiply", {f("load_float", f("key")), f.real(16)})); }};

// Each combines the value so far, x, with a loaded float, y, into a value of moderate size. Only y, which is
// exact, goes through a discontinuous operation.
using Recipe = Term (*)(Formula& f, Term x, Term y);
constexpr Recipe recipes[] = {
    [](Formula& f, Term x, Term y) { return node(f, "multiply", {x, f("tanh", y)}); },
    [](Formula& f, Term x, Term y) { return node(f, "subtract", {f("sin", x), y}); },
    [](Formula& f, Term x, Term y) {
      return node(f, "divide", {x, node(f, "add", {f.real(2), f("cos", y)})});
    },
    [](Formula& f, Term x, Term y) { return f("erf", f("add", x, y)); },
    [](Formula& f, Term x, Term y) { return f("minimum", x, y); },
    [](Formula& f, Term x, Term y) { return f("maximum", y, x); },
    [](Formula& f, Term x, Term y) { return f("log", node(f, "add", {f("exp", y), f("absolute", x)})); },
    [](Formula& f, Term x, Term y) { return f("sqrt", node(f, "add", {f("multiply", x, x), f("exp", y)})); },
    [](Formula& f, Term x, Term y) {
      return node(f, "power", {node(f, "add", {f.real(1.5F), f("tanh", x)}), f("sin", y)});
    },
    [](Formula& f, Term x, Term y) { return node(f, "select", {node(f, "less", {y, f.real(0.25F)}), x, y}); },
    [](Formula& f, Term x, Term y) {
      return node(f, "select", {node(f, "equal", {f("floor", y), f.real(0)}), y, x});
    },
    [](Formula& f, Term x, Term y) { return f("add", x, f("remainder", y, f.real(-0.75F))); },
    [](Formula& f, Term x, Term y) { return f("add", x, f("floor_divide", y, f.real(1.5F))); },
    [](Formula& f, Term x, Term y) { return node(f, "multiply", {f("detach", f("tanh", x)), y}); },
    [](Formula& f, Term x, Term y) {
      return node(f, "select", {node(f, "less_equal", {f("key"), f("query")}), f("add", x, y), x});
    }};

// Between them they use every recipe, and so every operation.
std::vector<Formula> random_formulas(Random& random) {
  std::vector<Recipe> steps(std::begin(recipes), std::end(recipes));
  std::vector<IndexRecipe> indices(std::begin(index_recipes), std::end(index_recipes));
  random.shuffle(steps);
  random.shuffle(indices);
  std::vector<Formula> formulas(3);
  for (size_t number = 0; number < formulas.size(); ++number) {
    Formula& f = formulas[number];
    const Term score = f("score");
    Term x = score;
    for (size_t step = number; step < steps.size(); step += formulas.size())
      x = steps[step](f, x, f("load_float", indices[step % indices.size()](f)));
    f("add", x, score);
  }
  return formulas;
}

Formula gate_on_key() {
  Formula f;
  node(f, "multiply", {f("score"), f("load_float", f("key"))});
  return f;
}

// Every maximum is so large that backward must subtract it before it scales the scores.
Formula huge_bias_on_key() {
  Formula f;
  node(f, "add", {node(f, "add", {f("score"), f("load_float", f("key"))}), f.real(300)});
  return f;
}

// Short enough for hopper, with values of both types from each side alone and from the two together.
Formula gates_on_both_sides() {
  Formula f;
  const Term gates = node(f, "multiply", {f("load_float", f("query")), f("load_float", f("key"))});
  const Term is_lower = node(f, "less", {f("load_integer", f("key")), f("load_integer", f("query"))});
  const Term by_distance = f("load_float", node(f, "subtract", {f("query"), f("key")}));
  node(f, "multiply", {f("score"), node(f, "select", {is_lower, gates, by_distance})});
  return f;
}

// The first query sees nothing. Where a key is hidden, the select's unused branch is NaN or infinite.
Formula decay_before_query() {
  Formula f;
  const Term distance = node(f, "subtract", {f("query"), f("key")});
  const Term decay = node(f, "multiply", {f("log", f("to_real", distance)), f("load_float", f("head"))});
  node(f, "select",
       {node(f, "less", {f.integer(0), distance}), node(f, "subtract", {f("score"), decay}),
        f.real(-infinity)});
  return f;
}

}  // namespace

void add_function_cases(Catalogue& catalogue) {
  catalogue.family("function");
  const auto add = [&](const std::string& name, const Formula& formula, DType type, Sizes sizes,
                       const Shaper& shape) {
    const auto with_function = [&](Case& c) {
      c.function = formula;
      c.floats = 40;
      shape(c);
    };
    catalogue.add(name, type, sizes, with_function);
    catalogue.add(name, DType::float32, {sizes.sq / 2, sizes.skv / 2, 24}, with_function);
  };

  add("gate", gate_on_key(), DType::bfloat16, {70, 90, 128}, [](Case& c) { c.floats = c.skv; });
  add("gate-blocks", gate_on_key(), DType::bfloat16, {280, 400, 128}, [](Case& c) {
    c.floats = c.skv;
    c.blocks = {"11", 70};
    c.causal = true;
    c.group = 2;
  });
  add("gate-terms", gate_on_key(), DType::bfloat16, {130, 150, 128}, [](Case& c) {
    c.softcap = 3;
    c.bias = {"1hqk"};
    c.relative_bias = {"1ht"};
    c.slopes = Slopes::by_head;
    c.sinks = Pattern{};
    c.dropout = 0.1;
    c.dlse = c.max_scores = true;
  });
  add("gate-paged", gate_on_key(), DType::bfloat16, {1, 1, 128},
      [](Case& c) { serve(c, {1, 40}, {300, 90}, 16); });
  add("huge", huge_bias_on_key(), DType::bfloat16, {130, 150, 256}, [](Case& c) { c.floats = c.skv; });
  add("both-sides", gates_on_both_sides(), DType::float16, {270, 290, 64},
      [](Case& c) { c.floats = c.integers = c.skv; });
  add("hides", decay_before_query(), DType::float16, {150, 140, 64}, [](Case&) {});
  add("hides-packed", decay_before_query(), DType::float16, {1, 1, 64}, [](Case& c) {
    pack(c, {70, 0, 130, 1}, {40, 3, 150, 9}, 3, 2);
    c.gradients = "qb";
    c.index_storage = Storage::spaced;
  });

  size_t turn = 0;
  for (const Formula& formula : random_formulas(catalogue.random())) {
    add("random-" + std::to_string(turn), formula, all_types.at(turn % 2), {70, 140, fast_dims.at(turn)},
        [&](Case& c) {
          c.integers = 100;
          c.batch = 2;
          c.group = turn == 1 ? 2 : 1;
          c.index_type = turn == 0 ? DType::int32 : DType::int64;
        });
    ++turn;
  }
}

}  // namespace regard::conformance
