#include "conformance/resident.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace regard::conformance {
namespace {

// It leaves the workspace no better aligned than the C ABI promises.
constexpr size_t workspace_guard = guard_bytes + REGARD_WORKSPACE_ALIGNMENT;

constexpr std::array changing_inputs{Slot::rng_state, Slot::lengths_kv};

bool written_by(Pass pass, Slot slot) { return is_gradient(slot) == (pass == Pass::backward); }

}  // namespace

std::vector<Slot> results_of(const Case& spec, Pass pass) {
  const BySlot<Geometry> tensors = lay_out(spec);
  std::vector<Slot> slots;
  for (const Slot slot : result_slots) {
    if (tensors[slot].given() && written_by(pass, slot)) slots.push_back(slot);
  }
  return slots;
}

Resident::Resident(const Inputs& inputs, Device& device) : inputs_(inputs), device_(device) {
  const BySlot<Geometry> geometries = lay_out(spec());
  for (size_t index = 0; index < slot_count; ++index) {
    const auto slot = static_cast<Slot>(index);
    if (!geometries[slot].given()) continue;
    if (is_result(slot)) {
      results_[slot] = Tensor(geometries[slot], poison);
      buffers_[slot] = place(results_[slot]);
    } else {
      buffers_[slot] = place(inputs[slot]);
      device_.copy(buffers_[slot], inputs[slot].buffer.data(), inputs[slot].bytes);
    }
  }
  arguments_ = Arguments(spec(), device_.id(), buffers_);
}

std::byte* Resident::place(const Tensor& tensor) {
  if (device_.is_host()) return const_cast<std::byte*>(tensor.buffer.data());
  return allocations_.emplace_back(device_.allocate(tensor.bytes)).get();
}

void Resident::reserve(Pass pass, size_t workspace_bytes) {
  Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  if (scratch.memory && scratch.bytes == workspace_bytes) return;
  scratch = {device_.allocate(workspace_bytes + 2 * workspace_guard), workspace_bytes};
}

void Resident::poison_outputs(Pass pass) {
  for (const Slot slot : result_slots) {
    if (results_[slot].given() && written_by(pass, slot))
      device_.fill(buffers_[slot], poison, results_[slot].bytes);
  }
  const Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  if (scratch.bytes != 0) device_.fill(scratch.memory.get(), poison, scratch.bytes + 2 * workspace_guard);
}

void Resident::launch(Pass pass, const Setting& setting) {
  const auto [problem, outputs, gradients] = with_setting(arguments_, setting);
  const Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  const regard_execution execution{sizeof execution, device_.stream(),
                                   scratch.bytes != 0 ? scratch.memory.get() + workspace_guard : nullptr,
                                   scratch.bytes, setting.threads};
  const regard_status status = pass == Pass::forward
                                   ? regard_forward(&problem, &outputs, &execution)
                                   : regard_backward(&problem, &outputs, &gradients, &execution);
  if (status != REGARD_OK) fail(status, regard_last_error());
}

void Resident::zero_changing_inputs() {
  for (const Slot slot : changing_inputs) {
    if (inputs_[slot].given()) device_.fill(buffers_[slot], std::byte{0}, inputs_[slot].bytes);
  }
}

void Resident::restore_changing_inputs() {
  for (const Slot slot : changing_inputs) {
    if (inputs_[slot].given()) device_.copy(buffers_[slot], inputs_[slot].buffer.data(), inputs_[slot].bytes);
  }
}

const Tensor& Resident::fetch(Slot slot) {
  device_.copy(results_[slot].buffer.data(), buffers_[slot], results_[slot].bytes);
  return results_[slot];
}

bool Resident::workspace_guards_hold(Pass pass) {
  const Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  if (scratch.bytes == 0) return true;
  std::array<std::byte, 2 * workspace_guard> guards{};
  device_.copy(guards.data(), scratch.memory.get(), workspace_guard);
  device_.copy(guards.data() + workspace_guard, scratch.memory.get() + workspace_guard + scratch.bytes,
               workspace_guard);
  return std::ranges::count(guards, poison) == std::ssize(guards);
}

}  // namespace regard::conformance
