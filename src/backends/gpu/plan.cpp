#include "backends/gpu/plan.hpp"

#include "backends/gpu/sequences.hpp"
#include "base/environment.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

// For REGARD_CHECK: copies the index tensors to the host and checks them there. It waits for the stream.
void check_indices_now(const Call& call, arch::Launcher& launcher) {
  Operands on_host = call;
  std::vector<std::vector<std::byte>> copies;
  const auto copy_of = [&](const void* data, ByteRange range) {
    std::vector<std::byte>& copy = copies.emplace_back(range.end - range.begin);
    if (!copy.empty())
      launcher.copy_to_host(static_cast<const std::byte*>(data) + range.begin, copy.data(), copy.size());
    return copy.data() - range.begin;
  };
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor || argument.types != Types::indices) continue;
    if (has_index_view(argument)) {
      auto& indices = view_of<IndexView>(argument, on_host);
      indices.data = copy_of(indices.data, bytes_spanned(argument, call.problem, indices));
    } else {
      View& view = view_of(argument, on_host);
      view.data = copy_of(view.data, bytes_spanned(view, extent_of(argument, call)));
    }
  }
  check_indices(on_host.problem);
}

// Whether a run may reuse the work list that an earlier run left in the workspace. Such a list depends only
// on the repaired offsets, which the last kernel compares with this run's. The keys' lengths affect its
// balance, but never whether it is right.
bool has_lasting_list(const Call& call) {
  const Problem& problem = call.problem;
  return call.operation == Operation::forward && problem.batch > 1 && problem.queries.packed() &&
         !problem.queries.lengths.given();
}

void queue(const Call& call, const Copies& copies, const Kernels& kernels, Workspace& workspace,
           arch::Launcher& launcher, const Execution& execution) {
  arch::DryRun skipping(launcher.limits());
  Context context{call, workspace, launcher,
                  execution.reuses_work_list && has_lasting_list(call) ? skipping : launcher};
  Parts last_merge;
  if (call.problem.has_indices()) context.last_merge = &last_merge;
  make_copies(copies, context);
  const SequenceChecks checks = prepare_sequences(context);
  kernels(context);
  finish_sequences(context, checks, execution.pending);
}

}  // namespace

Plan make_plan(const Platform& platform, const Call& call, std::string kernel_name, Copies copies,
               Kernels kernels) {
  Workspace measured;
  arch::DryRun dry_run(platform.limits(call.device.index));
  queue(call, copies, kernels, measured, dry_run, {});

  Plan plan{std::move(kernel_name), joined(copies, ",", &Argument::name), measured.bytes_needed()};
  plan.run = [&platform, copies = std::move(copies), kernels = std::move(kernels),
              bytes = plan.workspace_bytes](const Call& bound, const Execution& execution) {
    const std::unique_ptr<arch::Launcher> launcher = platform.launcher(bound, execution, bytes);
    if (bound.problem.has_indices() && environment_flag("REGARD_CHECK") && !launcher->is_capturing())
      check_indices_now(bound, *launcher);
    Workspace workspace(execution.workspace);
    queue(bound, copies, kernels, workspace, *launcher, execution);
  };
  return plan;
}

}  // namespace regard::gpu
