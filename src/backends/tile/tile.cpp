#include "backends/tile/tile.hpp"

#include "backends/decode/kernels.hpp"
#include "backends/decode/mixed_batch.hpp"
#include "backends/gpu/score_source.hpp"
#include "backends/gpu/support_by_device.hpp"
#include "backends/tile/mixed_batch.hpp"
#include "backends/tile/passes.hpp"

namespace regard::tile {
namespace {

// Tests force these. `compact` keeps to the shared memory of sm_86, sm_89 and sm_120. `general` keeps to the
// kernels that take every option and are compiled ahead of time.
constexpr const char* compact_variant = "compact";
constexpr const char* general_variant = "general";
constexpr int compact_shared_bytes = 99 * 1024;

class TileBackend final : public Backend {
 public:
  TileBackend(const gpu::Platform& platform, std::span<const Instance> instances,
              std::vector<std::string> variants)
      : platform_(platform), instances_(instances), support_(platform.survey, std::move(variants)) {}

  const DeviceSupport& support(int device_index) const override { return support_[device_index]; }
  Features features() const override { return features_of(Family::interpreted); }

  Plan plan(const Call& given) const override {
    const auto any_strides = [](const View& /*view*/, const Shape& /*shape*/) { return true; };
    const gpu::Copies copies = gpu::choose_copies(given, any_strides);
    const Call call = gpu::with_copies(given, copies);
    const arch::DeviceLimits limits = platform_.limits(call.device.index);
    const Selection selection = select(call, limits);
    std::string name = sentence(name_of(call.problem.q.dtype), ", ", selection.description());
    gpu::Kernels kernels = [selection](const gpu::Context& context) { launch_kernels(context, selection); };
    if (call.variant.empty() && is_mixed_batch(call, limits)) {
      name += " + " + decode::kernel_name(call.problem);
      kernels = decode::plan_mixed_batch(call.problem, limits, std::move(kernels), widens(call, limits));
    }
    return gpu::make_plan(platform_, given, std::move(name), copies, std::move(kernels));
  }

 private:
  Selection select(const Call& call, const arch::DeviceLimits& limits) const {
    const int shared_bytes = call.variant == compact_variant
                                 ? lesser(limits.shared_bytes, compact_shared_bytes)
                                 : limits.shared_bytes;
    const ScoreFunction& function = call.problem.score_function;
    const bool compiles =
        function.given() && call.variant != general_variant && platform_.can_compile(call.device.index);
    Family family = call.variant != general_variant && is_plain(call) ? Family::plain : Family::general;
    if (function.given() && !compiles) family = Family::interpreted;
    Selection selection = select_kernels(call, instances_, family, shared_bytes);
    if (compiles) selection.function_source = gpu::source_of(function);
    selection.bare = compiles && is_bare(call);
    return selection;
  }

  const gpu::Platform& platform_;
  std::span<const Instance> instances_;
  gpu::SupportByDevice support_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const gpu::Platform& platform, std::span<const Instance> instances,
                                      std::vector<std::string> variants) {
  return std::make_unique<TileBackend>(platform, instances, std::move(variants));
}

std::unique_ptr<Backend> make_mma_backend(const gpu::Platform& platform) {
  static constexpr Instance instances[] = {REGARD_TILE_INSTANCES(REGARD_TILE_INSTANCE)};
  return make_backend(platform, instances, {compact_variant, general_variant});
}

}  // namespace regard::tile
