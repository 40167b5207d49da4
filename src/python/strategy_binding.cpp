#include <pybind11/stl.h>
#include <refleet/strategy.h>

#include "passes/mark_segments.h"
#include "python/bindings.h"

namespace refleet::python {

namespace py = pybind11;

void bind_strategy(py::module_& module) {
  using Names = std::vector<std::string>;
  py::class_<RefinedOpsPattern>(module, "RefinedOpsPattern")
      .def(py::init<Names, int, Names, Names>(), py::arg("main_ops") = Names(), py::arg("num") = 0,
           py::arg("pre_ops") = Names(), py::arg("suf_ops") = Names());
  py::class_<RecomputeConfigs>(module, "RecomputeConfigs")
      .def(py::init<Names, std::vector<int>, std::vector<RefinedOpsPattern>>());
  py::class_<DistributedStrategy>(module, "Strategy").def(py::init<bool, RecomputeConfigs>());
  module.def("require_known", &detail::require_known);
}

}  // namespace refleet::python
