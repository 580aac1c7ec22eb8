#include "backends/tile/tile_backend.hpp"

#include "backends/tile/passes.hpp"

namespace regard::tile {

std::vector<std::string> variants_for(const arch::DeviceLimits& limits) {
  if (limits.shared_bytes <= compact_shared_bytes) return {"compact"};
  return {"compact", "large"};
}

std::span<const Instance> mma_instances() {
  static constexpr Instance list[] = {REGARD_TILE_INSTANCES(REGARD_TILE_INSTANCE)};
  return list;
}

std::optional<Refusal> TileBackend::check(const Call& call) const {
  if (call.variant != "large") return std::nullopt;
  int most = 0;
  select(call).for_each([&](const Instance& instance) { most = greater(most, instance.shared_bytes); });
  if (most > compact_shared_bytes) return std::nullopt;
  return refuse("variant", "large is for kernels with over ", compact_shared_bytes,
                " bytes of shared memory, and this call's need ", most);
}

std::string TileBackend::kernel_name(const Call& call) const {
  constexpr const char* jobs[] = {"out", "dq", "dk", "dv", "dk+dv", "dbias"};
  std::string name = name_of(call.problem.q.dtype);
  select(call).for_each([&](const Instance& instance) {
    const Config& config = instance.config;
    name += sentence(", ", jobs[static_cast<int>(config.job)], config.general() ? " general " : " plain ",
                     config.pieced() ? "pieced" : sentence("d", config.dim), " ", config.rows, "x",
                     config.columns);
  });
  return name;
}

size_t TileBackend::workspace_bytes(const Call& call) const {
  Workspace workspace;
  arch::DryRun launcher(limits(call));
  run_pass(call, select(call), workspace, launcher);
  return workspace.bytes_needed();
}

void TileBackend::launch(const Call& call, const Execution& execution, arch::Launcher& launcher) const {
  Workspace workspace(execution.workspace);
  run_pass(call, select(call), workspace, launcher);
}

Selection TileBackend::select(const Call& call) const {
  const int available = limits(call).shared_bytes;
  return select_kernels(call, instances(call),
                        call.variant == "compact" ? lesser(available, compact_shared_bytes) : available);
}

}  // namespace regard::tile
