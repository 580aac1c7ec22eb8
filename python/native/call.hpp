// A call of the C ABI, filled in from Python by the table of arguments.
#pragma once

#include "python.hpp"
#include "semantics/arguments.hpp"

namespace regard::python {

// These are in the order of regard.h's constants.
inline constexpr std::string_view operations[] = {"forward", "backward"};
inline constexpr std::string_view device_types[] = {"cpu", "cuda", "hip"};
inline constexpr std::string_view layouts[] = {"bshd", "bhsd", "sbhd", "thd"};
inline constexpr std::string_view aligns[] = {"", "top_left", "bottom_right"};
inline constexpr std::string_view dtypes[] = {"", "float32", "float16", "bfloat16", "int32", "int64", "bool"};

template <class T>
T& field_at(void* holder, size_t offset) {
  return *reinterpret_cast<T*>(static_cast<char*>(holder) + offset);
}

const Argument& argument_of(PyObject* name);

// `options` is a dict by the table's names. The problem borrows its strings.
void read_options(PyObject* options, regard_problem& problem);

// `array` has DLPack's exchange table, or is a DLPack capsule or a `Spec`. The tensor borrows its memory.
regard_device read_tensor(const char* name, PyObject* array, regard_tensor& tensor);
void* current_stream(PyObject* array, regard_device device);

// Closes the gaps. The last axis becomes innermost, and the others nest as they did.
void make_dense(regard_tensor& tensor);

class Call {
 public:
  // `tensors` is a dict by name. `results` is a tuple of the names of more, which get a shape but no data.
  Call(PyObject* operation, PyObject* options, PyObject* tensors, PyObject* results);
  Call(const Call&) = delete;

  const regard_call* get() const { return &call_; }
  regard_tensor& tensor(const Argument& argument) { return structs_.tensor(argument); }

  // Of all that a plan depends on.
  size_t hash() const;

 private:
  struct Structs {
    regard_problem problem{sizeof(problem)};
    regard_outputs outputs{sizeof(outputs)};
    regard_gradients gradients{sizeof(gradients)};

    regard_tensor& tensor(const Argument& argument);
  };

  void read_tensors(PyObject* tensors);
  void lay_out(const Argument& result);

  Structs structs_;
  regard_call call_{sizeof(call_), 0, &structs_.problem, &structs_.outputs, nullptr};
};

}  // namespace regard::python
