#pragma once

#include <torch/csrc/utils/pybind.h>

#include <utility>

namespace refleet::python {

/// Keeps a Python object for code that may drop it without the GIL.
class Held {
 public:
  explicit Held(pybind11::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    PyObject* object = object_.release().ptr();
    if (Py_IsInitialized() != 0) {
      const PyGILState_STATE gil = PyGILState_Ensure();
      Py_XDECREF(object);
      PyGILState_Release(gil);
    }
  }

  [[nodiscard]] const pybind11::object& get() const { return object_; }

 private:
  pybind11::object object_;
};

}  // namespace refleet::python
