// The extension module refleet._native, which the Python package calls. Each bind function adds one
// area of the C++ library to it. python/refleet/_native.pyi gives the types of all that they add.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>

namespace refleet::python {

namespace py = pybind11;

void bind_strategy(py::module_& module);
void bind_compile(py::module_& module);
void bind_budget(py::module_& module);
void bind_group(py::module_& module);
void bind_layerwise(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_state(py::module_& module);
void bind_recompute(py::module_& module);

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Holds a C++ scope guard until Python calls close(), so that its end does not wait for the
/// garbage collector.
struct ClosableScope {
  std::shared_ptr<void> guard;
};

/// Runs `action`, and turns a std::system_error into Python's OSError. The caller has the GIL.
template <typename Action>
void with_os_errors(const std::string& path, const Action& action) {
  try {
    action();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str());
    throw py::error_already_set();
  }
}

/// Convert between the plain values of a saved state (see `refleet._train.plain_values`) and nested
/// IValues. The caller has the GIL.
c10::IValue to_tree(py::handle object);
py::object from_tree(const c10::IValue& tree);

}  // namespace refleet::python
