#include "backends/cudnn/translation.hpp"

#include <algorithm>

#include "backends/cudnn/edges.hpp"
#include "backends/cudnn/limits.hpp"

namespace regard::cudnn {
namespace {

Causal causal_of(const Problem& problem, bool padded) {
  if (!problem.band.bounded()) return Causal::no;
  // Where both alignments mean the same, cuDNN combines top left with more options.
  const bool square = !padded && problem.queries.capacity == problem.keys.capacity;
  return problem.bottom_right && !square ? Causal::bottom_right : Causal::top_left;
}

TensorForm form_of(const View& view, Shape shape) {
  TensorForm form{view.dtype,
                  {shape.batch, shape.heads, shape.rows, shape.columns},
                  {view.batch_stride, view.head_stride, view.row_stride, 1}};
  // cuDNN wants a stride on an axis of size 1 too.
  int64_t span = shape.columns;
  for (int axis = 0; axis < 3; ++axis) span = std::max(span, form.sizes[axis] * form.strides[axis]);
  for (int axis = 2; axis >= 0; --axis) {
    if (form.strides[axis] == 0) form.strides[axis] = span;
  }
  return form;
}

}  // namespace

Translation::Translation(const Call& call, Workspace& workspace)
    : call_(call),
      padded_(call.problem.queries.ragged() || call.problem.keys.ragged()),
      workspace_(workspace) {
  const Problem& problem = call.problem;
  spec_ = {call.device.index, call.operation, causal_of(problem, padded_),
           problem.deterministic && call.operation == Operation::backward, problem.scale};
  const auto queries = [&](int32_t dim) {
    return Shape{problem.batch, problem.heads, problem.queries.capacity, dim};
  };
  const auto keys = [&](int32_t dim) {
    return Shape{problem.batch, problem.kv_heads, problem.keys.capacity, dim};
  };

  bind_input(Port::q, problem.q, queries(problem.dim));
  bind_input(Port::k, problem.k, keys(problem.dim));
  bind_input(Port::v, problem.v, keys(problem.dim_v));
  bind(Port::out, call.outputs.out, queries(problem.dim_v));
  bind_scratch(Port::lse, DType::float32, queries(1));
  if (problem.bias.given()) bind(Port::bias, problem.bias, shape_of_bias(call));
  if (padded_) {
    bind_scratch(Port::query_lengths, DType::int32, {.batch = problem.batch});
    bind_scratch(Port::key_lengths, DType::int32, {.batch = problem.batch});
  }
  if (call.operation == Operation::forward) return;

  const Gradients& gradients = call.gradients;
  bind_input(Port::dout, gradients.dout, queries(problem.dim_v));
  bind_gradient(Port::dq, gradients.dq, queries(problem.dim));
  bind_gradient(Port::dk, gradients.dk, keys(problem.dim));
  bind_gradient(Port::dv, gradients.dv, keys(problem.dim_v));
  if (gradients.dbias.given()) bind(Port::dbias, gradients.dbias, shape_of_bias(call));
}

void Translation::bind(Port port, const View& view, Shape shape) {
  views_[port] = view;
  spec_.tensors[port] = form_of(view, shape);
}

void Translation::bind_scratch(Port port, DType dtype, Shape shape) {
  const int64_t plane = int64_t{shape.rows} * shape.columns;
  void* data = workspace_.take<std::byte>(shape.batch * (shape.heads * plane) * size_of(dtype));
  bind(port, {data, shape.heads * plane, plane, shape.columns, 1, dtype}, shape);
}

void Translation::bind_input(Port port, const View& view, Shape shape) {
  padded_ ? bind_scratch(port, view.dtype, shape) : bind(port, view, shape);
}

void Translation::bind_gradient(Port port, const View& view, Shape shape) {
  view.given() ? bind(port, view, shape) : bind_scratch(port, call_.problem.q.dtype, shape);
}

void Translation::execute_graph(void* memory, void* stream) const {
  ByPort<void*> addresses;
  std::ranges::transform(views_.all, addresses.all.begin(), &View::data);
  execute(spec_, addresses, memory, stream);
}

void Translation::run(void* memory, void* stream) const {
  const Problem& problem = call_.problem;
  const EdgeKernels edges(problem, stream);
  if (padded_) {
    edges.write_lengths(views_[Port::query_lengths].at<int32_t>(0), views_[Port::key_lengths].at<int32_t>(0));
    edges.zero_idle_rows(Role::query, problem.dim, problem.q, views_[Port::q]);
    edges.zero_idle_rows(Role::key, problem.dim, problem.k, views_[Port::k]);
    edges.zero_idle_rows(Role::key, problem.dim_v, problem.v, views_[Port::v]);
  }
  if (call_.operation == Operation::forward) {
    execute_graph(memory, stream);
    edges.finish_forward(views_[Port::lse], call_.outputs);
    return;
  }

  if (padded_) edges.zero_idle_rows(Role::query, problem.dim_v, call_.gradients.dout, views_[Port::dout]);
  if (call_.gradients.dbias.given() && spec_.causal != Causal::no) {
    edges.zero_bias_gradient(call_.gradients.dbias, shape_of_bias(call_));
  }
  edges.restore_lse(call_.outputs.stats, views_[Port::lse]);
  execute_graph(memory, stream);
  if (padded_) {
    edges.zero_idle_rows(Role::query, problem.dim, views_[Port::dq], views_[Port::dq]);
    edges.zero_idle_rows(Role::key, problem.dim, views_[Port::dk], views_[Port::dk]);
    edges.zero_idle_rows(Role::key, problem.dim_v, views_[Port::dv], views_[Port::dv]);
  }
}

}  // namespace regard::cudnn
