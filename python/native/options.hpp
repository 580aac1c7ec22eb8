// The arguments that are not tensors. Their types are checked here, and their values by the library.
#pragma once

#include "python.hpp"
#include "semantics/description.hpp"

namespace regard::python {

template <class T>
T& field_at(void* holder, size_t offset) {
  return *reinterpret_cast<T*>(static_cast<char*>(holder) + offset);
}

inline const Argument& argument_of(PyObject* name) {
  static PyObject* const rows = [] {
    PyObject* by_name = checked(PyDict_New());
    for (const Argument& row : arguments)
      checked(PyDict_SetItemString(by_name, c_str(row.name), build("n", &row - arguments).get()));
    return by_name;
  }();
  PyObject* row = PyDict_GetItem(rows, name);
  if (row == nullptr) raise(PyExc_TypeError, "got an unexpected keyword argument %R", name);
  return arguments[PyLong_AsSsize_t(row)];
}

// Whether `value` is an instance of `kind`, a class of Python's module `numbers`.
inline bool is_number(PyObject* value, const char* kind) {
  if (PyLong_Check(value)) return true;
  const Object numbers = own(PyImport_ImportModule("numbers"));
  return checked(PyObject_IsInstance(value, own(PyObject_GetAttrString(numbers.get(), kind)).get())) != 0;
}

inline void read_option(const Argument& option, PyObject* value, regard_problem& problem) {
  const char* name = c_str(option.name);
  const auto store = [&]<class T>(T content) { field_at<T>(&problem, option.field) = content; };
  const auto require = [&](bool holds, const char* allowed) {
    if (!holds) raise(PyExc_TypeError, "%s is %R; it must be %s", name, value, allowed);
  };
  const bool flagged = option.flag != Argument::no_flag;
  const bool nullable = flagged || option.kind == Kind::integer || option.kind == Kind::text;
  if (value == Py_None && (nullable || option.feature == Feature::determinism)) return;
  if (flagged) field_at<bool>(&problem, option.flag) = true;
  switch (option.kind) {
    case Kind::flag:  // NumPy's bool is no Integral
      require(is_number(value, "Integral") || type_name(value) == "bool", "True or False");
      return store(checked(PyObject_IsTrue(value)) != 0);
    case Kind::real:
      require(PyFloat_Check(value) || is_number(value, "Real"), "a Python number");
      return store(checked(PyFloat_AsDouble(value)));
    case Kind::integer:  // it saturates, so a huge window is an open one
      require(is_number(value, "Integral"), "a Python integer");
      return store(checked(PyNumber_AsSsize_t(value, nullptr)));
    case Kind::layout:
      return store(choice(name, value, layout_names));
    case Kind::align:
      return store(choice(name, value, align_names));
    case Kind::precision:
      return store(choice(name, value, precision_names));
    case Kind::text:
      require(PyUnicode_Check(value), "a string or None");
      return store(text_of(value));
    default:
      auto& at = field_at<int64_t[4]>(&problem, option.field);
      require(option.kind == Kind::origin, "given as a tensor");
      checked(PyArg_Parse(value, "(llll)", at, at + 1, at + 2, at + 3));
  }
}

// Reads a dict of options, keyed by the table's names, and returns its hash. `problem` borrows its strings.
inline size_t read_options(PyObject* options, regard_problem& problem) {
  bool shifted = false;
  size_t hash = 0;
  PyObject *name, *value;
  for (Py_ssize_t place = 0; PyDict_Next(options, &place, &name, &value) != 0;) {
    const Argument& option = argument_of(name);
    read_option(option, value, problem);
    hash = mixed(hash, checked(PyObject_Hash(value)));
    shifted |= option.feature == Feature::shift && value != Py_None;
  }
  if (shifted) problem.align = REGARD_ALIGN_SHIFT;
  return hash;
}

}  // namespace regard::python
