#include "backends/cudnn/limits.hpp"

namespace regard::cudnn {
namespace {

constexpr int alignment_bytes = 16;
constexpr int32_t largest_dim = 256;
constexpr int32_t most_heads_or_batch = 65535;

std::optional<Refusal> check_sizes(const Problem& problem) {
  if (auto refusal = gpu::check_head_dims(problem, largest_dim)) return refusal;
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

std::optional<Refusal> check_bias_gradient(const Call& call) {
  const Problem& problem = call.problem;
  if (!call.gradients.dbias.given() || !(problem.has_indices() || problem.deterministic)) return std::nullopt;
  return refuse("option", "it takes no gradient of bias together with seqlens or deterministic");
}

// Whether rows are contiguous and aligned, with positive strides. An axis of size 1 may keep its stride of 0.
bool has_plain_rows(const View& view, const Shape& shape) {
  const auto fits = [&](int64_t stride, int32_t size) {
    return size == 1 || (stride > 0 && stride * size_of(view.dtype) % alignment_bytes == 0);
  };
  return reinterpret_cast<uintptr_t>(view.data) % alignment_bytes == 0 && view.column_stride == 1 &&
         fits(view.batch_stride, shape.batch) && fits(view.head_stride, shape.heads) &&
         fits(view.row_stride, shape.rows);
}

// A copy keeps a bias's broadcast axes, and cuDNN takes none along the queries or the keys.
std::optional<Refusal> check_bias(const Call& call) {
  const Call copied = gpu::with_copies(call, copies_for(call));
  for (const View& view : {copied.problem.bias, call.gradients.dbias}) {
    if (!view.given() || has_plain_rows(view, shape_of_bias(call))) continue;
    return refuse("alignment", "bias and its gradient need a contiguous row for each query, aligned to ",
                  alignment_bytes, " bytes, but one has strides ", view.row_stride, " and ",
                  view.column_stride);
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

gpu::Copies copies_for(const Call& call) {
  return gpu::choose_copies(call, has_plain_rows, !has_plain_rows(call.problem.bias, shape_of_bias(call)));
}

std::optional<Refusal> check_limits(const Call& call) {
  if (auto refusal = check_bias_gradient(call)) return refusal;
  if (auto refusal = check_sizes(call.problem)) return refusal;
  if (auto refusal = gpu::check_alignment(call, has_plain_rows)) return refusal;
  return check_bias(call);
}

}  // namespace regard::cudnn
