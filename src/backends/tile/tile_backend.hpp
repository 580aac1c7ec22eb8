// The host side of the tile back end, less what depends on the kind of device.
#pragma once

#include "backends/tile/selection.hpp"
#include "base/workspace.hpp"

namespace regard::tile {

// What tests can force. "compact" keeps to the shared memory of the smallest NVIDIA GPUs, and "general" to
// the kernels that take every option.
std::vector<std::string> variants();

// The list of instances.hpp, for NVIDIA GPUs and their emulation.
std::span<const Instance> mma_instances();

class TileBackend : public Backend {
 public:
  std::optional<Refusal> check(const Call& call) const override;
  std::string kernel_name(const Call& call) const override;
  size_t workspace_bytes(const Call& call) const override;

 protected:
  // For `run`, which makes the launcher.
  void launch(const Call& call, const Execution& execution, arch::Launcher& launcher) const;

 private:
  virtual arch::DeviceLimits limits(const Call& call) const = 0;
  virtual std::span<const Instance> instances(const Call& call) const = 0;

  void queue(const Call& call, Workspace& workspace, arch::Launcher& launcher) const;
  Selection select(const Call& call) const;
};

}  // namespace regard::tile
