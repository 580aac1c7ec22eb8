// A call of the C ABI, filled in from Python by the table of arguments.
#pragma once

#include "options.hpp"
#include "tensors.hpp"

namespace regard::python {

class Call : public regard_call {
 public:
  // `given` holds the operation, a dict of options, a dict of tensors, and the names of the results. The
  // results get shapes and strides here, and their memory later.
  explicit Call(PyObject* const* given) : regard_call{sizeof(regard_call), 0, &problem_, &outputs_} {
    operation = REGARD_FORWARD + choice("operation", given[0], operation_names);
    if (has_gradients(static_cast<Operation>(operation))) gradients = &gradients_;
    if (has_tangents(static_cast<Operation>(operation))) tangents = &tangents_;
    options_hash_ = read_options(given[1], problem_);
    problem_.device = read_tensors(given[2], [&](PyObject* name) {
      const Argument& argument = argument_of(name);
      return std::pair(&add(argument), argument.holder == Holder::outputs && operation == REGARD_FORWARD);
    });
    for (int n = 0; n < checked(PyTuple_Size(given[3])); ++n)
      lay_out(argument_of(PyTuple_GetItem(given[3], n)));
  }
  Call(const Call&) = delete;

  regard_tensor& tensor(const Argument& argument) {
    if (argument.kind != Kind::tensor) raise(PyExc_TypeError, "%s is not a tensor", c_str(argument.name));
    void* const holders[] = {&problem_, &outputs_, &gradients_, &tangents_};
    return field_at<regard_tensor>(holders[static_cast<int>(argument.holder)], argument.field);
  }

  // Refuses an `out` that overlaps an input, since kernels read while they write. The call must be valid.
  void require_separate_out() {
    if (operation != REGARD_FORWARD || outputs_.out.data == nullptr) return;
    const auto out = bytes_of(outputs_.out);
    for (const Argument* row : std::span(given_, count_)) {
      const auto [begin, end] = bytes_of(tensor(*row));
      if (row->holder == Holder::problem && begin < out.second && out.first < end)
        raise(PyExc_ValueError, "out overlaps %s, but must lie apart from every input", c_str(row->name));
    }
  }

  // The plan cache's key: the options, the device, and each tensor's type, shape, strides and alignment.
  size_t hash() {
    size_t hash = mixed(options_hash_, problem_.device.type + 4 * problem_.device.index);
    for (const Argument* row : std::span(given_, count_)) {
      const auto& [data, dtype, rank, shape, strides] = tensor(*row);
      hash = mixed(mixed(hash, row - arguments),
                   16 * dtype + reinterpret_cast<uintptr_t>(data) % REGARD_ALIGNMENT);
      for (int axis = 0; axis < rank; ++axis) hash = mixed(mixed(hash, shape[axis]), strides[axis]);
    }
    return hash;
  }

 private:
  regard_tensor& add(const Argument& argument) {
    if (tensor(argument).dtype == REGARD_ABSENT) given_[count_++] = &argument;
    return tensor(argument);
  }

  // Sets a result's type, shape and dense strides. If q or v has too few axes, this reads zeros for the
  // missing sizes, and the library then refuses that input.
  void lay_out(const Argument& result) {
    regard_tensor& laid = add(result);
    const Argument& primal = primal_of(result);
    if (primal.holder == Holder::problem) {
      laid = tensor(primal);
    } else if (primal.form == Form::tokens) {
      laid = problem_.q;
      if (laid.dtype == REGARD_FLOAT8_E4M3) laid.dtype = REGARD_BFLOAT16;
      laid.shape[std::max(laid.rank - 1, 0)] = problem_.v.shape[std::max(problem_.v.rank - 1, 0)];
    } else {
      laid = {.dtype = REGARD_FLOAT32};
      const std::string_view layout = layout_names[problem_.layout];
      for (const char role : primal.axes) {
        const size_t axis = role == 'i' ? layout.find_first_of("st") : layout.find(role);
        if (role == '2') laid.shape[laid.rank++] = 2;
        if (axis != std::string_view::npos) laid.shape[laid.rank++] = problem_.q.shape[axis];
      }
    }
    laid.data = nullptr;
    make_dense(laid);
  }

  regard_problem problem_{sizeof(problem_)};
  regard_outputs outputs_{sizeof(outputs_)};
  regard_gradients gradients_{sizeof(gradients_)};
  regard_tangents tangents_{sizeof(tangents_)};
  const Argument* given_[std::size(arguments)];  // the rows of the call's tensors
  size_t count_ = 0, options_hash_ = 0;
};

}  // namespace regard::python
