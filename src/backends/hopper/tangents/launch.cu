// The kernel of forward mode (jvp.cuh) and of the second pass (second.cuh), and its launches. It is
// persistent and warp-specialised like ../kernel.cuh, and shares that kernel's scheduler and masking. Its
// loaders bring each tile together with the same tile of its tangent.
#include <algorithm>

#include "backends/gpu/backward.hpp"
#include "backends/hopper/launch.hpp"
#include "backends/hopper/registers.hpp"
#include "backends/hopper/scheduler.cuh"
#include "backends/hopper/tangents/jvp.cuh"
#include "backends/hopper/tangents/launch.hpp"
#include "backends/hopper/tangents/second.cuh"

namespace regard::hopper::tangents {

template <class Element, int Row>
__global__ void __launch_bounds__(kernels[Row].tiling().threads(), 1)
    differentiate(const __grid_constant__ TangentParams params) {
  constexpr Kernel kernel = kernels[Row];
  constexpr Registers registers(kernel.groups, true);
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kernel>*>(memory);
  if (threadIdx.x == 0) shared.init();
  await_earlier_kernels();
  __syncthreads();

  const int warp = uniform(static_cast<int>(threadIdx.x / warp_size));
  if (warp < group_warps) {
    shrink_registers<registers.producer>();
    Loaders<kernel> loaders(params, shared);
    if (warp == 0) Scheduler<kernel.tiling()>(params.base, shared).run();
    if (warp == 1) loaders.stream_qk();
    if (warp == 2) loaders.stream_vo();
    if (warp == 3) loaders.load_own();
  } else {
    grow_registers<registers.consumer>();
    using Item =
        std::conditional_t<kernel.pass == Pass::jvp, JvpItem<Element, kernel>, SecondItem<Element, kernel>>;
    Walker<Element, kernel>(params, shared, {warp / group_warps - 1, warp % group_warps})
        .template run<Item>();
  }
}

namespace {

const Kernel& kernel_for(const Problem& problem, Pass pass) {
  return *std::ranges::find_if(kernels, [&](const Kernel& kernel) {
    return kernel.pass == pass && kernel.dim >= greater(problem.dim, problem.dim_v);
  });
}

std::vector<Pass> passes_of(const Call& call) {
  if (call.operation == Operation::tangent) return {Pass::jvp};
  std::vector<Pass> passes;
  if (call.gradients.dq.given()) passes.push_back(Pass::dq);
  if (call.gradients.dk.given() || call.gradients.dv.given()) passes.push_back(Pass::dkdv);
  return passes;
}

template <class Element, int Row = 0>
void launch_row(const Kernel& kernel, arch::Launcher& launcher, int32_t blocks, const TangentParams& params) {
  constexpr int shared_bytes = sizeof(Shared<kernels[Row]>);
  static_assert(shared_bytes <= most_shared_bytes);
  if constexpr (Row + 1 < std::ssize(kernels)) {
    if (&kernel != kernels + Row) return launch_row<Element, Row + 1>(kernel, launcher, blocks, params);
  }
  launch<differentiate<Element, Row>>(launcher, {blocks, kernel.tiling().threads() / warp_size, shared_bytes},
                                      params);
}

void map_tensors(const Call& call, const Kernel& kernel, TangentParams& params) {
  const Problem& problem = call.problem;
  const auto map = [&](Role role, bool of_vo, int32_t rows, TensorMap& primal_map, TangentMap& moved) {
    const bool of_keys = role == Role::key;
    const View& values = of_keys ? (of_vo ? problem.v : problem.k) : of_vo ? call.gradients.dout : problem.q;
    const View moves = of_keys ? (of_vo ? call.tangents.tv : call.tangents.tk)
                       : of_vo ? View{}
                               : call.tangents.tq;
    if (!values.given()) return;
    // An empty tensor may have a null address. Its map only ever loads zeros, so another tensor can stand in.
    const bool empty = side_of(params.base.problem, role).max_length == 0;
    const int32_t dim = of_vo ? problem.dim_v : problem.dim;
    primal_map = make_tensor_map(!empty ? values : of_keys ? problem.q : problem.k, dim, rows);
    moved.given = moves.given() && !empty;
    moved.map = moved.given ? make_tensor_map(moves, dim, rows) : primal_map;
  };
  const Role own = kernel.owns_queries() ? Role::query : Role::key;
  const Role other = kernel.owns_queries() ? Role::key : Role::query;
  map(own, false, group_rows, params.base.own_qk, params.own_qk);
  map(own, true, group_rows, params.base.own_vo, params.own_vo);
  map(other, false, kernel.columns, params.base.other_qk, params.other_qk);
  map(other, true, kernel.columns, params.base.other_vo, params.other_vo);
}

}  // namespace

std::string kernel_names(const Call& call) {
  constexpr const char* names[] = {"jvp", "second dq", "second dkdv"};
  const std::string text = joined(passes_of(call), " + ", [&](Pass pass) {
    const Kernel& kernel = kernel_for(call.problem, pass);
    return sentence(names[static_cast<int>(pass)], " d", kernel.dim, ' ', kernel.tiling().rows(), 'x',
                    kernel.columns);
  });
  return text.empty() ? "row sums only" : text;
}

void launch_kernels(const gpu::Context& context) {
  const Call& call = context.call;
  TangentParams params{
      .tsinks = call.tangents.tsinks, .tout = call.tangents.tout, .tlse = call.tangents.tlse};
  if (call.operation == Operation::second) {
    params.terms = gpu::compute_query_terms(context);
    params.tangent_terms = gpu::compute_tangent_terms(context);
    gpu::sum_sink_gradients(context, gpu::deltas_in(params.terms), params.tangent_terms);
  }
  for (const Pass pass : passes_of(call)) {
    const Kernel& kernel = kernel_for(call.problem, pass);
    const Tiling tiling = kernel.tiling();
    KernelLaunch schedule(context, {}, tiling);
    const int32_t blocks = schedule.blocks_to_launch(schedule.take_counter());
    if (blocks == 0) continue;
    params.base = schedule.params();
    map_tensors(call, kernel, params);
    const auto start = call.problem.q.dtype == DType::float16 ? launch_row<Float16> : launch_row<BFloat16>;
    start(kernel, context.launcher, blocks, params);
  }
}

}  // namespace regard::hopper::tangents
