#include "backends/cudnn/limits.hpp"

#include <utility>

namespace regard::cudnn {
namespace {

constexpr int alignment_bytes = 16;
constexpr int32_t most_heads_or_batch = 65535;

std::optional<Refusal> check_sizes(const Problem& problem) {
  if (problem.q.dtype == DType::float32)
    return refuse("dtype", "q is float32, but must be float16 or bfloat16");
  for (const int32_t dim : {problem.dim, problem.dim_v}) {
    if (dim % 8 != 0 || dim > 256)
      return refuse("head_dim", "a head dim is ", dim, ", but must be a multiple of 8 up to 256");
  }
  for (const int32_t count : {problem.batch, problem.heads}) {
    if (count >= 1 && count <= most_heads_or_batch) continue;
    return refuse("size", "batch and heads are ", problem.batch, " and ", problem.heads,
                  ", but each must be from 1 to ", most_heads_or_batch);
  }
  if (problem.queries.capacity < 1 || problem.keys.capacity < 2) {
    return refuse("size", "there are ", problem.queries.capacity, " queries and ", problem.keys.capacity,
                  " keys, but there must be at least 1 and 2");
  }
  return std::nullopt;
}

std::optional<Refusal> check_options(const Call& call) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const bool ragged = problem.queries.ragged() || problem.keys.ragged();
  const std::pair<bool, const char*> options[] = {
      {problem.queries.packed(), "the layout thd"},
      {problem.paging.given(), "page_table"},
      {problem.segmented(), "segment ids"},
      {problem.mask.given(), "a boolean mask"},
      {problem.band.left != Band::open || (problem.band.bounded() && problem.band.right != 0), "a window"},
      {problem.band.bounded() && problem.shift != 0, "a shift"},
      {problem.slopes.given(), "alibi_slopes"},
      {problem.softcap != 0, "softcap"},
      {problem.sinks.given(), "sinks"},
      {problem.dropout.active, "dropout"},
      {problem.scale <= 0, "a scale that is not positive"},
      {gradients.dlse.given(), "a gradient of lse"},
      {gradients.dbias.given() && ragged, "a gradient of bias with seqlens"},
      {gradients.dbias.given() && problem.deterministic, "a deterministic gradient of bias"},
  };
  for (const auto& [given, name] : options) {
    if (given)
      return refuse("option", "the call has ", name, ", but cuDNN takes only causal, seqlens and bias");
  }
  return std::nullopt;
}

// An axis of size 1 has stride 0, which is no repetition.
bool has_plain_rows(const View& view, Shape shape) {
  const auto fits = [&](int64_t stride, int32_t size) {
    return size == 1 || (stride > 0 && stride * size_of(view.dtype) % alignment_bytes == 0);
  };
  return reinterpret_cast<uintptr_t>(view.data) % alignment_bytes == 0 && view.column_stride == 1 &&
         fits(view.batch_stride, shape.batch) && fits(view.head_stride, shape.heads) &&
         fits(view.row_stride, shape.rows);
}

std::optional<Refusal> check_layouts(const Call& call) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const Shape queries{problem.batch, problem.heads, problem.queries.capacity};
  const Shape keys{problem.batch, problem.kv_heads, problem.keys.capacity};
  const struct {
    const char* name;
    const View& view;
    Shape shape;
  } tensors[] = {{"q", problem.q, queries},
                 {"k", problem.k, keys},
                 {"v", problem.v, keys},
                 {"out", call.outputs.out, queries},
                 {"dout", gradients.dout, queries},
                 {"dq", gradients.dq, queries},
                 {"dk", gradients.dk, keys},
                 {"dv", gradients.dv, keys},
                 {"bias", problem.bias, shape_of_bias(call)},
                 {"dbias", gradients.dbias, shape_of_bias(call)}};
  for (const auto& [name, view, shape] : tensors) {
    if (!view.given() || has_plain_rows(view, shape)) continue;
    return refuse("alignment", name, " is at ", view.data, " with strides ", view.batch_stride, ", ",
                  view.head_stride, ", ", view.row_stride, " and ", view.column_stride,
                  " over batch, head, row and column, but its rows must be ",
                  "contiguous, distinct, ascending and aligned to ", alignment_bytes, " bytes");
  }
  return std::nullopt;
}

}  // namespace

Shape shape_of_bias(const Call& call) {
  const Problem& problem = call.problem;
  Shape shape{problem.bias.batch_stride == 0 ? 1 : problem.batch,
              problem.bias.head_stride == 0 ? 1 : problem.heads};
  if (call.gradients.dbias.given()) shape = call.gradients.bias_shape;
  return {shape.batch, shape.heads, problem.queries.capacity, problem.keys.capacity};
}

std::optional<Refusal> check_limits(const Call& call) {
  if (auto refusal = check_options(call)) return refusal;
  if (auto refusal = check_sizes(call.problem)) return refusal;
  return check_layouts(call);
}

}  // namespace regard::cudnn
