// The extension module refleet._native.
#include <refleet/errors.h>

#include <exception>
#include <utility>

#include "backend/memory_meter.h"
#include "base/interruption.h"
#include "python/bindings.h"

namespace py = pybind11;

namespace refleet::python {
namespace {

void translate_error(std::exception_ptr thrown) {
  const auto raise = [](const char* name, auto... arguments) {
    const py::object type = py::module_::import("refleet._errors").attr(name);
    py::set_error(type, type(arguments...));
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const BudgetError& error) {
    raise("BudgetError", error.what(), error.smallest_bytes);
  } catch (const CaptureError& error) {
    raise("CaptureError", error.what());
  }
}

/// Other signals' handlers wait, since they would run in the middle of a step.
void raise_if_interrupted() {
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() != 0) {
    PyErr_SetInterrupt();
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

double memory_fraction(c10::Device device) {
  const py::gil_scoped_acquire gil;
  const py::object module = py::module_::import("torch").attr("get_device_module")(
      c10::DeviceTypeName(device.type(), /*lower_case=*/true));
  const py::object getter = py::getattr(module, "get_per_process_memory_fraction", py::none());
  return getter.is_none() ? 1 : getter(static_cast<int>(device.index())).cast<double>();
}

}  // namespace
}  // namespace refleet::python

PYBIND11_MODULE(_native, module) {
  using namespace refleet::python;
  py::register_local_exception_translator(&translate_error);
  refleet::detail::set_interruption_check(&raise_if_interrupted);
  refleet::detail::set_memory_fraction_source(&memory_fraction);
  module.def("hold_interruptions", &refleet::detail::hold_interruptions);
  module.def("holds_interruptions", &refleet::detail::holds_interruptions);
  bind_strategy(module);
  bind_compile(module);
  bind_budget(module);
  bind_group(module);
  bind_layerwise(module);
  bind_optimizer(module);
  bind_state(module);
  bind_recompute(module);
  bind_autocast(module);
}
