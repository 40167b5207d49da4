#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <vector>

#include "interop/autocast/autocast_scope.h"
#include "python/bindings.h"

namespace refleet::python {
namespace {

namespace py = pybind11;

struct AutocastScope {
  std::shared_ptr<void> entered;
};

}  // namespace

void bind_autocast(py::module_& module) {
  using Names = std::vector<std::string>;
  py::class_<AutocastScope>(module, "AutocastScope")
      .def(py::init([](const std::string& device_type, c10::ScalarType dtype, const Names& white,
                       const Names& black) {
        return AutocastScope{.entered =
                                 detail::enter_autocast(c10::Device(device_type).type(), dtype,
                                                        detail::make_cast_lists(white, black))};
      }))
      .def("close", [](AutocastScope& self) { self.entered.reset(); });
}

}  // namespace refleet::python
