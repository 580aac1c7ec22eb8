// Python's C API with owned references, and with its errors as C++ exceptions.
#pragma once

#include <Python.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <span>
#include <string>

namespace regard::python {

// Thrown once Python's error indicator has been set.
struct Raised {};

using Object = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

template <class... Values>
[[noreturn]] void raise(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw Raised{};
}

// Returns the result of a Python API call, or throws if that call has set an error.
template <class T>
T checked(T result) {
  if (PyErr_Occurred() != nullptr) throw Raised{};
  return result;
}

inline Object own(PyObject* object) { return Object(checked(object)); }

template <class... Values>
Object build(const char* format, Values... values) {
  return own(Py_BuildValue(format, values...));
}

template <class Make>
Object tuple_of(Py_ssize_t size, const Make& make) {
  Object tuple = own(PyTuple_New(size));
  for (Py_ssize_t index = 0; index < size; ++index)
    PyTuple_SetItem(tuple.get(), index, make(index).release());
  return tuple;
}

constexpr size_t mixed(size_t hash, size_t value) { return std::rotl(hash ^ value, 23) * 0x9e3779b97f4a7c15; }

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): names are whole literals
constexpr const char* c_str(std::string_view name) { return name.data(); }

inline const char* text_of(PyObject* text) { return checked(PyUnicode_AsUTF8AndSize(text, nullptr)); }

inline std::string type_name(PyObject* value) { return text_of(own(PyType_GetName(Py_TYPE(value))).get()); }

// The place of a string among `names`. An empty name stands for None.
inline int choice(const char* name, PyObject* value, std::span<const std::string_view> names) {
  const std::string_view text = PyUnicode_Check(value) ? text_of(value) : "";
  const auto found = std::ranges::find(names, text);
  if (found != names.end() && text.empty() == (value == Py_None)) return found - names.begin();
  std::string listed;
  for (const auto known : names) listed += known.empty() ? ", None" : ", '" + std::string(known) + "'";
  raise(PyExc_ValueError, "%s is %R; it must be one of %s", name, value, listed.c_str() + 2);
}

}  // namespace regard::python
