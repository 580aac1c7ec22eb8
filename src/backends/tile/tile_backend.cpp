#include "backends/tile/tile_backend.hpp"

#include "backends/gpu/decode/decode.hpp"
#include "backends/tile/passes.hpp"

namespace regard::tile {
namespace {

namespace decode = gpu::decode;

// The variants of the general kernels keep even a few queries to those.
bool decodes(const Call& call) {
  return (call.variant.empty() || decode::splitting_of(call) != decode::Splitting::automatic) &&
         decode::takes(call);
}

}  // namespace

std::vector<std::string> variants_for(const arch::DeviceLimits& limits) {
  std::vector<std::string> variants{decode::split_variant, decode::unsplit_variant, "compact"};
  if (limits.shared_bytes > compact_shared_bytes) variants.emplace_back("large");
  return variants;
}

std::span<const Instance> mma_instances() {
  static constexpr Instance list[] = {REGARD_TILE_INSTANCES(REGARD_TILE_INSTANCE)};
  return list;
}

std::optional<Refusal> TileBackend::check(const Call& call) const {
  if (call.variant != "large") return decode::check_variant(call);
  const int most = select(call).most_shared_bytes();
  if (most > compact_shared_bytes) return std::nullopt;
  return refuse("variant", "large is for kernels with over ", compact_shared_bytes,
                " bytes of shared memory, and this call's need ", most);
}

std::string TileBackend::kernel_name(const Call& call) const {
  if (decodes(call)) return decode::kernel_name(call.problem);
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
  if (decodes(call)) {
    decode::run(call.problem, call.outputs, workspace, launcher, decode::splitting_of(call));
  } else {
    run_pass(call, select(call), workspace, launcher);
  }
}

Selection TileBackend::select(const Call& call) const {
  const int available = limits(call).shared_bytes;
  return select_kernels(call, instances(call),
                        call.variant == "compact" ? lesser(available, compact_shared_bytes) : available);
}

}  // namespace regard::tile
