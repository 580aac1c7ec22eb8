// A case's tensors on a device, ready for any back end.
#pragma once

#include "conformance/device.hpp"
#include "conformance/inputs.hpp"
#include "conformance/plan.hpp"

namespace regard::conformance {

class Resident {
 public:
  Resident(const Inputs& inputs, Device& device);

  const Case& spec() const { return inputs_.spec(); }
  Device& device() const { return device_; }

  Plan plan(Pass pass, const Setting& setting) const { return plan_for(arguments_, pass, setting); }

  // Gives a pass exactly the workspace that it asked for, between guards.
  void reserve(Pass pass, size_t workspace_bytes);
  // Makes the pass's results and workspace NaN.
  void poison_outputs(Pass pass);
  // Throws the library's error.
  void launch(Pass pass, const Setting& setting);

  // These act on what changes between the replays of a graph: the random state, the lengths and the
  // queries' offsets.
  void zero_changing_inputs();
  void restore_changing_inputs();

  // Copies a result to the host. The next launch may change it there.
  const Tensor& fetch(Field field);
  const Tensor& fetched(Field field) const { return results_[field]; }
  bool workspace_guards_hold(Pass pass);

 private:
  struct Scratch {
    std::shared_ptr<std::byte> memory;
    size_t bytes = 0;
  };

  std::byte* place(const Tensor& tensor);

  const Inputs& inputs_;
  Device& device_;
  ByField<Tensor> results_;
  std::vector<std::shared_ptr<std::byte>> allocations_;
  ByField<std::byte*> buffers_;
  Arguments arguments_;
  std::array<Scratch, 4> scratch_;  // by pass
};

// The results that a case has and that this pass writes.
std::vector<Field> results_of(const Case& spec, Pass pass);

}  // namespace regard::conformance
