#include <refleet/group.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/launch.h"
#include "comm/timeout.h"
#include "python/bindings.h"

namespace refleet::python {

void bind_group(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init())
      .def(py::init([](c10d::Backend& backend) {
        return Group(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(&backend));
      }))
      .def("all_reduce", &Group::all_reduce, WithoutGil())
      .def("all_gather", &Group::all_gather, WithoutGil())
      .def("broadcast", &Group::broadcast, WithoutGil());
  using detail::Rendezvous;
  py::class_<Rendezvous>(module, "Rendezvous")
      .def(py::init<int, int, std::string, std::optional<std::uint32_t>>())
      .def("__eq__", &Rendezvous::operator==, py::is_operator())
      .def_readonly("rank", &Rendezvous::rank)
      .def_readonly("size", &Rendezvous::size)
      .def_readonly("address", &Rendezvous::address)
      .def_readonly("local_rank", &Rendezvous::local_rank);
  module.def("find_rendezvous", &detail::find_rendezvous);
  module.def("read_rendezvous", &detail::read_rendezvous);
  module.def("choose_timeout",
             [](std::optional<double> asked) { return detail::choose_timeout(asked).count(); });
  module.def("run_or_exit",
             [](const py::function& function, double seconds, const std::string& activity) {
               const detail::Watchdog watchdog(detail::Seconds(seconds), activity);
               function();
             });
}

}  // namespace refleet::python
