#pragma once

#include <pybind11/pybind11.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace refleet::python {

/// Raises the OSError that a std::system_error from `action` stands for. The caller has the GIL.
template <typename Action>
void with_os_errors(const std::string& path, const Action& action) {
  try {
    action();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str());
    throw pybind11::error_already_set();
  }
}

}  // namespace refleet::python
