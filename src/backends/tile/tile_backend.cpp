#include "backends/tile/tile_backend.hpp"

#include "backends/gpu/decode/decode.hpp"
#include "backends/tile/passes.hpp"

namespace regard::tile {
namespace {

namespace decode = gpu::decode;

// What sm_86, sm_89 and sm_120 give a block.
constexpr int compact_shared_bytes = 99 * 1024;

}  // namespace

std::vector<std::string> variants() {
  return {"compact", "general", decode::split_variant, decode::unsplit_variant};
}

std::span<const Instance> mma_instances() {
  static constexpr Instance list[] = {REGARD_TILE_INSTANCES(REGARD_TILE_INSTANCE)};
  return list;
}

std::optional<Refusal> TileBackend::check(const Call& call) const { return decode::check_variant(call); }

std::string TileBackend::kernel_name(const Call& call) const {
  if (decode::takes(call)) return decode::kernel_name(call.problem);
  return sentence(name_of(call.problem.q.dtype), ", ", select(call).description());
}

size_t TileBackend::workspace_bytes(const Call& call) const {
  Workspace workspace;
  arch::DryRun launcher(limits(call));
  queue(call, workspace, launcher);
  return workspace.bytes_needed();
}

void TileBackend::launch(const Call& call, const Execution& execution, arch::Launcher& launcher) const {
  Workspace workspace(execution.workspace);
  queue(call, workspace, launcher);
}

void TileBackend::queue(const Call& call, Workspace& workspace, arch::Launcher& launcher) const {
  if (decode::takes(call)) {
    decode::run(call.problem, call.outputs, workspace, launcher, decode::splitting_of(call));
  } else {
    run_pass(call, select(call), workspace, launcher);
  }
}

Selection TileBackend::select(const Call& call) const {
  const int available = limits(call).shared_bytes;
  const int shared_bytes = call.variant == "compact" ? lesser(available, compact_shared_bytes) : available;
  const bool plain = call.variant != "general" && is_plain(call);
  return select_kernels(call, instances(call), plain ? Features::plain : Features::general, shared_bytes);
}

}  // namespace regard::tile
