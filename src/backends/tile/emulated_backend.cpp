// The tile kernels on the emulator, as a back end of the CPU device. Only the tests' library has it.
#include "arch/emu/launcher.hpp"
#include "backends/tile/tile.hpp"
#include "backends/tile/tile_backend.hpp"

namespace regard {
namespace {

// An H100's shared memory. Few multiprocessors and a small cache, so that small calls meet their limits.
constexpr arch::DeviceLimits emulated_limits{.wave_size = arch::MmaLayout::wave_size,
                                             .multiprocessors = 2,
                                             .shared_bytes = 227 * 1024,
                                             .l2_bytes = 512 * 1024};

// Lets kernels touch the call's tensors, each from its lowest element to its highest.
class Permits {
 public:
  Permits(const Call& call, emu::Launcher& launcher) : launcher_(launcher) {
    const Problem& problem = call.problem;
    const Gradients& gradients = call.gradients;
    const bool forward = call.pass == Pass::forward;
    const auto queries = [&](int32_t columns) {
      return Shape{problem.queries.packed() ? 1 : problem.batch, problem.heads, problem.queries.capacity,
                   columns};
    };
    const auto keys = [&](int32_t columns) {
      const Paging& paging = problem.paging;
      return paging.given() ? Shape{paging.total_pages, problem.kv_heads, paging.page_size, columns}
                            : Shape{problem.keys.packed() ? 1 : problem.batch, problem.kv_heads,
                                    problem.keys.capacity, columns};
    };
    const Shape pairs{problem.batch, problem.heads, problem.queries.max_length, problem.keys.max_length};

    allow({problem.q}, queries(problem.dim), false);
    allow({problem.k}, keys(problem.dim), false);
    allow({problem.v}, keys(problem.dim_v), false);
    allow({problem.bias, problem.mask}, pairs, false);
    allow({problem.slopes}, {problem.batch, problem.heads}, false);
    allow({problem.sinks}, {1, problem.heads}, false);
    allow({call.outputs.out}, queries(problem.dim_v), forward);
    allow({call.outputs.lse}, queries(1), forward);
    allow({call.outputs.stats}, queries(2), forward);
    allow({gradients.dout}, queries(problem.dim_v), false);
    allow({gradients.dlse}, queries(1), false);
    allow({gradients.dq}, queries(problem.dim), true);
    allow({gradients.dk}, keys(problem.dim), true);
    allow({gradients.dv}, keys(problem.dim_v), true);
    allow({gradients.dbias}, gradients.bias_shape, true);
    allow({gradients.dsinks}, {1, problem.heads}, true);
  }

 private:
  void allow(std::initializer_list<View> views, const Shape& shape, bool writable) {
    if (shape.batch == 0 || shape.heads == 0 || shape.rows == 0 || shape.columns == 0) return;
    for (const View& view : views) {
      if (!view.given()) continue;
      int64_t lowest = 0;
      int64_t highest = 0;
      for (const int64_t reach :
           {view.offset(shape.batch - 1, 0), view.offset(0, shape.heads - 1),
            view.offset(0, 0, shape.rows - 1), view.offset(0, 0, 0, shape.columns - 1)}) {
        (reach < 0 ? lowest : highest) += reach;
      }
      const int64_t size = size_of(view.dtype);
      launcher_.allow(view.at<std::byte>(lowest * size), (highest - lowest + 1) * size, writable);
    }
  }

  emu::Launcher& launcher_;
};

class EmulatedTileBackend final : public tile::TileBackend {
 public:
  const DeviceSupport& support(int /*device_index*/) const override { return support_; }

  void run(const Call& call, const Execution& execution) const override {
    emu::Launcher launcher(arch::MmaLayout::name, limits(call));
    const Permits permits(call, launcher);
    launcher.allow(execution.workspace, workspace_bytes(call), true);
    launch(call, execution, launcher);
  }

 private:
  arch::DeviceLimits limits(const Call& /*call*/) const override { return emulated_limits; }
  std::span<const tile::Instance> instances(const Call& /*call*/) const override {
    return tile::mma_instances();
  }

  DeviceSupport support_{.usable = true, .detail = "a GPU emulated on the CPU", .variants = tile::variants()};
};

}  // namespace

const Backend& tile_emulated_backend() {
  static const EmulatedTileBackend backend;
  return backend;
}

}  // namespace regard
