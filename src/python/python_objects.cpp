#include "python/python_objects.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/SafePyObject.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include <stdexcept>
#include <utility>

// The saved-tensor hooks use Python's C API. They run for each saved tensor, and pybind11 could
// stop a replay only by one more C++ throw, which costs as much as the rest of a small region.

namespace refleet::python {
namespace {

template <typename T>
T* unwrap(PyObject* capsule) {
  auto* value = static_cast<T*>(PyCapsule_GetPointer(capsule, nullptr));
  if (value == nullptr) {
    throw py::error_already_set();
  }
  return value;
}

template <typename T>
PyObject* wrap(T value) {
  return PyCapsule_New(
      std::make_unique<T>(std::move(value)).release(), nullptr, [](PyObject* self) {
        const std::unique_ptr<T> owned(static_cast<T*>(PyCapsule_GetPointer(self, nullptr)));
      });
}

PyObject* pack(PyObject* packer, PyObject* tensor) {
  HANDLE_TH_ERRORS
  detail::Unpacker unpacker = (*unwrap<detail::Packer>(packer))(py::cast<at::Tensor>(tensor));
  if (unpacker) {
    return wrap(std::move(unpacker));
  }
  PyErr_SetNone(py::module_::import("refleet._errors").attr("ReplayComplete").ptr());
  return nullptr;
  END_HANDLE_TH_ERRORS
}

PyObject* unpack(PyObject* /*nothing*/, PyObject* packed) {
  HANDLE_TH_ERRORS
  const detail::Unpacker& unpacker = *unwrap<detail::Unpacker>(packed);
  at::Tensor tensor;
  {
    // Unpacking may wait for a replay on another thread, which needs the GIL.
    const py::gil_scoped_release released;
    tensor = unpacker();
  }
  return THPVariable_Wrap(tensor);
  END_HANDLE_TH_ERRORS
}

c10::SafePyObject make_function(PyMethodDef& definition, PyObject* self) {
  PyObject* function = PyCFunction_New(&definition, self);
  if (function == nullptr) {
    throw py::error_already_set();
  }
  return {function, getPyInterpreter()};
}

class PrintableError final : public py::error_already_set {
 public:
  explicit PrintableError(const py::error_already_set& error)
      : py::error_already_set(error), message_(describe(error)) {}

  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  static std::string describe(const py::error_already_set& error) {
    const py::object lines =
        py::module_::import("traceback").attr("format_exception_only")(error.value());
    return printable(py::str("").attr("join")(lines).attr("rstrip")());
  }

  /// Unlike a string, it can be copied without throwing.
  std::runtime_error message_;
};

}  // namespace

std::string printable(py::handle text) {
  const auto bytes = py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) {
    throw py::error_already_set();
  }
  return bytes;
}

void rethrow_printable(const py::error_already_set& error) {
  throw PrintableError(error);
}

SharedObject share(py::object object) {
  return {std::make_unique<py::object>(std::move(object)).release(), [](py::object* kept) {
            PyObject* reference = std::unique_ptr<py::object>(kept)->release().ptr();
            if (Py_IsInitialized() != 0) {
              const PyGILState_STATE gil = PyGILState_Ensure();
              Py_XDECREF(reference);
              PyGILState_Release(gil);
            }
          }};
}

std::shared_ptr<void> pack_saved_tensors(detail::Packer packer) {
  static PyMethodDef pack_definition{.ml_name = "pack", .ml_meth = &pack, .ml_flags = METH_O};
  static PyMethodDef unpack_definition{.ml_name = "unpack", .ml_meth = &unpack, .ml_flags = METH_O};
  const py::gil_scoped_acquire gil;
  const auto capsule = py::reinterpret_steal<py::object>(wrap(std::move(packer)));
  at::SavedTensorDefaultHooks::lazy_initialize();
  at::SavedTensorDefaultHooks::push_hooks(make_function(pack_definition, capsule.ptr()),
                                          make_function(unpack_definition, nullptr));
  return {nullptr, [](void* /*nothing*/) { at::SavedTensorDefaultHooks::pop_hooks(); }};
}

}  // namespace refleet::python
