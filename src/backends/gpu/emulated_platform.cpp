// The emulator, as a GPU on the CPU device. Only the tests' library has it.
#include "arch/emu/launcher.hpp"
#include "backends/gpu/platform.hpp"
#include "semantics/views.hpp"

namespace regard::gpu {
namespace {

DeviceSupport survey(int /*index*/) { return {.usable = true, .detail = "a GPU emulated on the CPU"}; }

// The shared memory is an H100's. The multiprocessors are few and L2 is small, so that small tests reach the
// code for calls that fill a GPU.
arch::DeviceLimits limits(int /*index*/) {
  return {.wave_size = arch::MmaLayout::wave_size,
          .multiprocessors = 2,
          .shared_bytes = 227 * 1024,
          .l2_bytes = 512 * 1024};
}

// Kernels may touch the call's tensors, each from its lowest element to its highest, and nothing else.
std::unique_ptr<arch::Launcher> launcher(const Call& call, const Execution& execution,
                                         size_t workspace_bytes) {
  auto emulator = std::make_unique<emu::Launcher>(arch::MmaLayout::name, limits(0));
  for (const Argument& argument : arguments) {
    if (argument.kind != Kind::tensor || has_index_view(argument)) continue;
    const View& view = view_of(argument, call);
    const auto [begin, end] = bytes_spanned(view, extent_of(argument, call));
    emulator->allow(view.at<std::byte>(begin), end - begin, is_written(argument, call.operation));
  }
  emulator->allow(execution.workspace, workspace_bytes, true);
  return emulator;
}

}  // namespace

const Platform emulated_platform{survey, limits, launcher};

}  // namespace regard::gpu
