#include "backends/tile/selection.hpp"

#include <algorithm>

#include "backends/gpu/elements.hpp"

namespace regard::tile {
namespace {

bool has_plain_options(const Problem& problem) {
  // Plain kernels take the max of unscaled scores, which must neither overflow nor change order.
  constexpr float least_scale = 0x1p-24F;
  constexpr float greatest_scale = 0x1p24F;
  return problem.scale >= least_scale && problem.scale <= greatest_scale && problem.softcap == 0 &&
         !problem.mask.given() && !problem.bias.given() && !problem.slopes.given() &&
         !problem.dropout.active && !problem.paging.given() &&
         (!problem.segmented() || problem.segments_are_runs());
}

bool has_plain_tensors(const Call& call) {
  const Problem& problem = call.problem;
  const Gradients& gradients = call.gradients;
  const auto all_chunked = [](std::initializer_list<const View*> views, int32_t columns) {
    return std::ranges::all_of(
        views, [&](const View* view) { return !view->given() || gpu::is_chunked(*view, columns); });
  };
  return all_chunked({&problem.q, &problem.k, &gradients.dq, &gradients.dk}, problem.dim) &&
         all_chunked({&problem.v, &call.outputs.out, &gradients.dout, &gradients.dv}, problem.dim_v);
}

}  // namespace

Selection select_kernels(const Call& call, std::span<const Instance> instances, int shared_bytes) {
  const Problem& problem = call.problem;
  const bool plain = has_plain_options(problem) && has_plain_tensors(call);
  const auto first_for = [&](Job job, Job or_job) {
    for (const Instance& instance : instances) {
      const Config& config = instance.config;
      if ((config.job == job || config.job == or_job) && config.type == problem.q.dtype &&
          (plain || config.general()) && instance.shared_bytes <= shared_bytes &&
          (config.pieced() || (problem.dim <= config.dim && problem.dim_v <= config.dim_v))) {
        return &instance;
      }
    }
    fail(REGARD_INTERNAL_ERROR, "no tile kernel fits in ", shared_bytes, " bytes of shared memory");
  };
  if (call.pass == Pass::forward) return {.out = first_for(Job::out, Job::out)};

  const Gradients& gradients = call.gradients;
  Selection selection;
  if (gradients.dq.given()) selection.queries = first_for(Job::dq, Job::dq);
  if (gradients.dk.given()) selection.keys = first_for(Job::dk, Job::dkv);
  if (gradients.dv.given() && (selection.keys == nullptr || selection.keys->config.job == Job::dk)) {
    selection.values = first_for(Job::dv, Job::dkv);
  }
  if (gradients.dbias.given()) selection.bias = first_for(Job::dbias, Job::dbias);
  return selection;
}

}  // namespace regard::tile
