#include <refleet/group.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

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
}

}  // namespace refleet::python
