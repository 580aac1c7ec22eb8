#include "backends/gpu/copies.hpp"

#include "backends/gpu/copy_kernel.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

template <class Visit>
void for_each_unaddressable(const Call& call, Addressable addressable, Visit visit) {
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor || has_index_view(argument) || !view_of(argument, call).given())
      continue;
    if (primal_of(argument).form == Form::tokens &&
        !addressable(view_of(argument, call), extent_of(argument, call)))
      visit(argument);
  }
}

CopyParams take_copy(const Argument& argument, DType dtype, const Context& context) {
  const View& view = view_of(argument, context.call);
  Shape chunks = extent_of(argument, context.call);
  const int32_t columns = chunks.columns;
  const int32_t chunk_columns = arch::Chunk::bytes / size_of(dtype);
  chunks.columns = ceil_div(columns, chunk_columns);
  View copy = dense_view(context.workspace.take<arch::Chunk>(count_of(chunks)), dtype, chunks,
                         int64_t{chunks.columns} * chunk_columns);
  copy.column_stride = 1;
  return {view, copy, chunks, columns, std::abs(view.row_stride) < std::abs(view.column_stride)};
}

arch::Grid grid_of_lanes(int64_t count, const Context& context) {
  return SmallKernel::grid_of_waves(ceil_div<int64_t>(count, context.launcher.limits().wave_size));
}

void widen_queries(Context& context) {
  Problem& problem = context.call.problem;
  const Shape descales{problem.batch, problem.kv_heads};
  const WideningParams params{
      take_copy(argument_named("q"), DType::bfloat16, context), problem.q_descale, problem.k_descale,
      dense_view(context.workspace.take<float>(count_of(descales)), DType::float32, descales, 1), descales};
  context.launcher.launch("widen_queries",
                          grid_of_lanes(greater(count_of(params.q.chunks), count_of(descales)), context),
                          params);
  problem.q = params.q.to;
  problem.q_descale = {};
  problem.k_descale = params.folded;
}

}  // namespace

Copies choose_unaddressable(const Call& call, Addressable addressable) {
  Copies copies;
  for_each_unaddressable(call, addressable, [&](const Argument& argument) {
    if (!is_written(argument, call.operation)) copies.push_back(&argument);
  });
  return copies;
}

Copies choose_copies(const Call& call, Addressable addressable, bool with_bias) {
  Copies copies = choose_unaddressable(call, addressable);
  copies.widens_queries = call.problem.has_e4m3_queries();
  const Argument* q = &argument_named("q");
  if (copies.widens_queries && (copies.empty() || copies.front() != q)) copies.insert(copies.begin(), q);
  const View& bias = call.problem.bias;
  if (bias.column_stride != 0 && (with_bias || bias.column_stride != 1))
    copies.push_back(&argument_named("bias"));
  return copies;
}

std::optional<Refusal> check_head_dims(const Problem& problem, int32_t largest) {
  const int32_t unit = arch::Chunk::bytes / size_of(problem.k.dtype);
  for (const int32_t dim : {problem.dim, problem.dim_v}) {
    if (dim > largest || dim % unit != 0)
      return refuse("head_dim", "head dims must be multiples of ", unit, " up to ", largest, ", not ", dim);
  }
  return {};
}

std::optional<Refusal> check_alignment(const Call& call, Addressable addressable) {
  const Problem& problem = call.problem;
  const bool spares_cache =
      !call.named && (problem.paging.given() || problem.queries.capacity <= few_queries);
  std::optional<Refusal> refusal;
  for_each_unaddressable(call, addressable, [&](const Argument& argument) {
    const bool is_cache = argument.axes.find('j') != std::string_view::npos;
    if (refusal || !(is_written(argument, call.operation) || (is_cache && spares_cache))) return;
    const View& view = view_of(argument, call);
    refusal = refuse("alignment", "rows must be contiguous and start on multiples of 16 bytes, but ",
                     argument.name, " starts ", reinterpret_cast<uintptr_t>(view.data) % arch::Chunk::bytes,
                     " bytes past one, with strides ", view.batch_stride, " (batch), ", view.head_stride,
                     " (head), ", view.row_stride, " (token) and ", view.column_stride, " (dim)");
  });
  return refusal;
}

void make_copies(const Copies& copies, Context& context) {
  for (const Argument* argument : copies) {
    if (copies.widens_queries && argument->name == "q") {
      widen_queries(context);
      continue;
    }
    View& view = view_of(*argument, context.call);
    const CopyParams params = take_copy(*argument, view.dtype, context);
    context.launcher.launch("copy_rows", grid_of_lanes(count_of(params.chunks), context), params);
    view = params.to;
  }
}

Call with_copies(const Call& call, const Copies& copies) {
  Workspace no_memory;
  arch::DryRun dry_run({.wave_size = 1});
  Context context{call, no_memory, dry_run, dry_run};
  make_copies(copies, context);
  return context.call;
}

}  // namespace regard::gpu
