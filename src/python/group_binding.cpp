#include <refleet/group.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/timeout.h"
#include "python/bindings.h"

namespace refleet::python {

namespace py = pybind11;

void bind_group(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Group>(module, "Group")
      .def(py::init())
      .def(py::init([](c10d::Backend& backend) {
        return Group(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(&backend));
      }))
      .def("all_reduce", &Group::all_reduce, WithoutGil())
      .def("all_gather", &Group::all_gather, WithoutGil())
      .def("broadcast", &Group::broadcast, WithoutGil());
  module.def("choose_timeout",
             [](std::optional<double> asked) { return detail::choose_timeout(asked).count(); });
  module.def("run_or_exit",
             [](const py::function& function, double seconds, const std::string& activity) {
               const detail::Watchdog watchdog(detail::Seconds(seconds), activity);
               function();
             });
}

}  // namespace refleet::python
