#include "conformance/resident.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace regard::conformance {
namespace {

// This size leaves the workspace no better aligned than the C ABI promises.
constexpr size_t workspace_guard = guard_bytes + REGARD_WORKSPACE_ALIGNMENT;

constexpr std::array changing_inputs{Field::rng_state, Field::lengths_q, Field::offsets_q, Field::lengths_kv};

bool written_by(Pass pass, Field field) {
  if (pass == Pass::tangent_with_outputs) return !is_gradient(field);
  return pass == (is_gradient(field) ? Pass::backward : is_derivative(field) ? Pass::tangent : Pass::forward);
}

}  // namespace

std::vector<Field> results_of(const Case& spec, Pass pass) {
  const ByField<Geometry> tensors = lay_out(spec);
  std::vector<Field> fields;
  for (const Field field : result_fields) {
    if (tensors[field].given() && written_by(pass, field)) fields.push_back(field);
  }
  return fields;
}

Resident::Resident(const Inputs& inputs, Device& device) : inputs_(inputs), device_(device) {
  const ByField<Geometry> geometries = lay_out(spec());
  for (size_t index = 0; index < field_count; ++index) {
    const auto field = static_cast<Field>(index);
    if (!geometries[field].given()) continue;
    if (is_result(field)) {
      results_[field] = Tensor(geometries[field], poison);
      buffers_[field] = place(results_[field]);
    } else {
      buffers_[field] = place(inputs[field]);
      device_.copy(buffers_[field], inputs[field].buffer.data(), inputs[field].bytes);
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
  for (const Field field : result_fields) {
    if (results_[field].given() && written_by(pass, field))
      device_.fill(buffers_[field], poison, results_[field].bytes);
  }
  const Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  if (scratch.bytes != 0) device_.fill(scratch.memory.get(), poison, scratch.bytes + 2 * workspace_guard);
}

void Resident::launch(Pass pass, const Setting& setting) {
  const Arguments set = with_setting(arguments_, setting);
  const auto& [problem, outputs, gradients, tangents] = set;
  const Scratch& scratch = scratch_.at(static_cast<size_t>(pass));
  const regard_execution execution{sizeof execution, device_.stream(),
                                   scratch.bytes != 0 ? scratch.memory.get() + workspace_guard : nullptr,
                                   scratch.bytes, setting.threads};
  try {
    if (const auto handle = plan_with_tangents(set, pass))
      return handle->run(problem, outputs_of(set, pass), pass == Pass::backward ? &gradients : nullptr,
                         execution, &tangents);
  } catch (const Error& error) {
    fail(error.status(), error.what());
  }
  const regard_status status = pass == Pass::forward
                                   ? regard_forward(&problem, &outputs, &execution)
                                   : regard_backward(&problem, &outputs, &gradients, &execution);
  if (status != REGARD_OK) fail(status, regard_last_error());
}

void Resident::zero_changing_inputs() {
  for (const Field field : changing_inputs) {
    if (inputs_[field].given()) device_.fill(buffers_[field], std::byte{0}, inputs_[field].bytes);
  }
}

void Resident::restore_changing_inputs() {
  for (const Field field : changing_inputs) {
    if (inputs_[field].given())
      device_.copy(buffers_[field], inputs_[field].buffer.data(), inputs_[field].bytes);
  }
}

const Tensor& Resident::fetch(Field field) {
  device_.copy(results_[field].buffer.data(), buffers_[field], results_[field].bytes);
  return results_[field];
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
