// Sets up the extension module refleet._native: its errors, its callbacks and each area's bindings.
#include <refleet/errors.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "backend/memory_meter.h"
#include "base/interruption.h"
#include "base/progress.h"
#include "interop/autocast/autocast_scope.h"
#include "python/bindings.h"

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
  } catch (const std::invalid_argument& error) {
    // The message may quote a path that is not UTF-8.
    py::set_error(PyExc_ValueError,
                  py::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
  }
}

/// Runs Python's handler for a pending Ctrl-C. Other signals' handlers wait for the step's end.
void raise_if_interrupted() {
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() != 0) {
    PyErr_SetInterrupt();
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

void log_in_python(detail::LogLevel level, const std::string& line) {
  const py::gil_scoped_acquire gil;
  const py::object logger = py::module_::import("logging").attr("getLogger")("refleet");
  // The line may quote a path that is not UTF-8.
  logger.attr(level == detail::LogLevel::kInfo ? "info" : "debug")(
      "%s", py::bytes(line).attr("decode")("utf-8", "backslashreplace"));
}

double memory_fraction(c10::Device device) {
  const py::gil_scoped_acquire gil;
  const py::object module = py::module_::import("torch").attr("get_device_module")(
      c10::DeviceTypeName(device.type(), /*lower_case=*/true));
  const py::object getter = py::getattr(module, "get_per_process_memory_fraction", py::none());
  return getter.is_none() ? 1 : getter(static_cast<int>(device.index())).cast<double>();
}

ClosableScope enter_autocast(const std::string& device_type, c10::ScalarType dtype,
                             const std::vector<std::string>& white,
                             const std::vector<std::string>& black) {
  return {.guard = detail::enter_autocast(c10::Device(device_type).type(), dtype,
                                          detail::make_cast_lists(white, black))};
}

}  // namespace
}  // namespace refleet::python

PYBIND11_MODULE(_native, module) {
  using namespace refleet::python;
  py::register_local_exception_translator(&translate_error);
  refleet::detail::set_interruption_check(&raise_if_interrupted);
  refleet::detail::set_log_sink(&log_in_python);
  refleet::detail::set_memory_fraction_source(&memory_fraction);
  module.def("hold_interruptions", &refleet::detail::hold_interruptions);
  module.def("holds_interruptions", &refleet::detail::holds_interruptions);
  py::class_<ClosableScope>(module, "Scope").def("close", [](ClosableScope& self) {
    self.guard.reset();
  });
  module.def("enter_autocast", &enter_autocast);
  bind_strategy(module);
  bind_compile(module);
  bind_budget(module);
  bind_group(module);
  bind_layerwise(module);
  bind_optimizer(module);
  bind_state(module);
  bind_recompute(module);
}
