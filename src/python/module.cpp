// The extension module refleet._native.
#include <refleet/errors.h>

#include <exception>
#include <utility>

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

}  // namespace
}  // namespace refleet::python

PYBIND11_MODULE(_native, module) {
  using namespace refleet::python;
  py::register_local_exception_translator(&translate_error);
  bind_strategy(module);
  bind_compile(module);
  bind_budget(module);
  bind_group(module);
  bind_layerwise(module);
  bind_optimizer(module);
  bind_recompute(module);
  bind_autocast(module);
}
