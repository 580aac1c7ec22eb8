// The arguments that are not tensors. Their types are checked here, and their values by the library.
#include "call.hpp"

namespace regard::python {
namespace {

bool is_number(PyObject* value, const char* kind) {
  if (PyLong_Check(value)) return true;
  const Object numbers = own(PyImport_ImportModule("numbers"));
  return checked(PyObject_IsInstance(value, own(PyObject_GetAttrString(numbers.get(), kind)).get())) != 0;
}

bool read_flag(const char* name, PyObject* value) {
  // NumPy's bool is no Integral.
  if (!is_number(value, "Integral") && std::string_view("bool") != text_of(type_name(value).get())) {
    raise(PyExc_TypeError, "%s is %R; it must be True or False", name, value);
  }
  return checked(PyObject_IsTrue(value)) != 0;
}

double read_real(const char* name, PyObject* value) {
  if (PyFloat_Check(value) || is_number(value, "Real")) return checked(PyFloat_AsDouble(value));
  raise(PyExc_TypeError, "%s is %R; it must be a Python number", name, value);
}

// It saturates, so a huge window is an open one.
int64_t read_integer(const char* name, PyObject* value) {
  if (is_number(value, "Integral")) return checked(PyNumber_AsSsize_t(value, nullptr));
  raise(PyExc_TypeError, "%s is %R; it must be a Python integer", name, value);
}

void read_option(const Argument& option, PyObject* value, regard_problem& problem) {
  const char* name = option.name.data();
  const auto store = [&]<class T>(T content) { field_at<T>(&problem, option.field) = content; };
  if (option.flag != Argument::no_flag) {
    if (value == Py_None) return;
    field_at<bool>(&problem, option.flag) = true;
  }
  switch (option.kind) {
    case Kind::flag:
      return store(read_flag(name, value));
    case Kind::real:
      return store(read_real(name, value));
    case Kind::integer:
      return store(value == Py_None ? 0 : read_integer(name, value));
    case Kind::layout:
      return store(choice(name, value, layouts));
    case Kind::align:
      return store(choice(name, value, aligns));
    case Kind::text:
      if (value == Py_None || PyUnicode_Check(value))
        return store(value == Py_None ? nullptr : text_of(value));
      raise(PyExc_TypeError, "%s is %R; it must be a string or None", name, value);
    case Kind::origin:
      for (int axis = 0; axis < 4; ++axis) {
        const Object start = own(PySequence_GetItem(value, axis));
        field_at<int64_t[4]>(&problem, option.field)[axis] = read_integer(name, start.get());
      }
      return;
    case Kind::tensor:
      raise(PyExc_TypeError, "%s is a tensor, and not an option", name);
  }
}

}  // namespace

void read_options(PyObject* options, regard_problem& problem) {
  bool shifted = false;
  PyObject *name, *value;
  for (Py_ssize_t place = 0; PyDict_Next(options, &place, &name, &value) != 0;) {
    const Argument& option = argument_of(name);
    read_option(option, value, problem);
    shifted |= option.feature == Feature::shift && value != Py_None;
  }
  if (shifted) problem.align = REGARD_ALIGN_SHIFT;
}

}  // namespace regard::python
