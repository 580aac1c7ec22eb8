#include "semantics/argument.hpp"
#include "semantics/validate.hpp"

namespace regard {
namespace {

// out, dout, dq, dk or dv.
View token_tensor(const ValidProblem& valid, const Argument& argument, const Side& side, int32_t heads,
                  int32_t dim) {
  const TokenLayout& layout = token_layout(valid.given.layout);
  argument.require_type({valid.problem.q.dtype}, ", as q is");
  argument.require_shape(layout.sizes(valid.problem.batch, heads, side.capacity, dim), layout.legend);
  return argument.view(layout.axes);
}

View like_out(const ValidProblem& valid, const Argument& argument) {
  return token_tensor(valid, argument, valid.problem.queries, valid.problem.heads, valid.problem.dim_v);
}

View like_lse(const Problem& problem, const Argument& argument) {
  argument.require_type({DType::float32});
  if (problem.queries.packed()) {
    argument.require_shape({problem.heads, problem.queries.capacity}, "[heads, tokens]");
    return argument.view({.head = 0, .row = 1});
  }
  argument.require_shape({problem.batch, problem.heads, problem.queries.capacity}, "[batch, heads, queries]");
  return argument.view({.batch = 0, .head = 1, .row = 2});
}

View like_stats(const Problem& problem, const Argument& argument) {
  argument.require_type({DType::float32});
  if (problem.queries.packed()) {
    argument.require_shape({problem.heads, problem.queries.capacity, 2}, "[heads, tokens, 2]");
    return argument.view({.head = 0, .row = 1, .column = 2});
  }
  argument.require_shape({problem.batch, problem.heads, problem.queries.capacity, 2},
                         "[batch, heads, queries, 2]");
  return argument.view({.batch = 0, .head = 1, .row = 2, .column = 3});
}

Outputs validate_outputs(const ValidProblem& valid, const regard_outputs& given, Access access) {
  Outputs outputs{.out = like_out(valid, {"out", given.out, valid.purpose, access})};
  if (Argument::given(given.lse))
    outputs.lse = like_lse(valid.problem, {"lse", given.lse, valid.purpose, access});
  if (Argument::given(given.stats) || access == Access::read) {
    outputs.stats = like_stats(valid.problem, {"stats", given.stats, valid.purpose, access});
  }
  return outputs;
}

void require_same_form(const Argument& gradient, const Argument& input) {
  gradient.require_type({input.dtype()}, ", the type of what it is the gradient of");
  gradient.require_shape(input.shape(), "the shape of what it is the gradient of");
}

}  // namespace

Outputs validate_written_outputs(const ValidProblem& valid, const regard_outputs& outputs) {
  return validate_outputs(valid, outputs, Access::write);
}

Outputs validate_saved_outputs(const ValidProblem& valid, const regard_outputs& outputs) {
  if (valid.problem.paging.given()) {
    fail(REGARD_INVALID_VALUE, "page_table is given to backward, but pages are for forward only");
  }
  return validate_outputs(valid, outputs, Access::read);
}

Gradients validate_gradients(const ValidProblem& valid, const regard_gradients& given) {
  const Problem& problem = valid.problem;
  const auto written = [&](const char* name, const regard_tensor& tensor) {
    return Argument(name, tensor, valid.purpose, Access::write);
  };
  Gradients gradients{.dout = like_out(valid, {"dout", given.dout, valid.purpose})};
  if (Argument::given(given.dlse)) gradients.dlse = like_lse(problem, {"dlse", given.dlse, valid.purpose});
  if (Argument::given(given.dq)) {
    gradients.dq = token_tensor(valid, written("dq", given.dq), problem.queries, problem.heads, problem.dim);
  }
  if (Argument::given(given.dk)) {
    gradients.dk = token_tensor(valid, written("dk", given.dk), problem.keys, problem.kv_heads, problem.dim);
  }
  if (Argument::given(given.dv)) {
    gradients.dv =
        token_tensor(valid, written("dv", given.dv), problem.keys, problem.kv_heads, problem.dim_v);
  }
  if (Argument::given(given.dbias)) {
    const Argument dbias = written("dbias", given.dbias);
    require_same_form(dbias, {"bias", valid.given.bias, valid.purpose});
    const Axes axes = broadcast_axes(dbias.rank());
    gradients.dbias = dbias.view(axes);
    gradients.bias_shape = {dbias.size(axes.batch), dbias.size(axes.head), dbias.size(axes.row),
                            dbias.size(axes.column)};
  }
  if (Argument::given(given.dsinks)) {
    const Argument dsinks = written("dsinks", given.dsinks);
    require_same_form(dsinks, {"sinks", valid.given.sinks, valid.purpose});
    gradients.dsinks = dsinks.view({.head = 0});
  }
  return gradients;
}

}  // namespace regard
