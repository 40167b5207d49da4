#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <string>
#include <vector>

#include "python/bindings.h"
#include "python/os_errors.h"
#include "python/state_trees.h"
#include "train/state/state_tree.h"
#include "train/state/training_state.h"

namespace py = pybind11;

namespace refleet::python {
namespace {

using detail::RankState;

/// `make` returns a RankState's fields as a tuple.
RankState state_from(py::handle make) {
  const py::gil_scoped_acquire gil;
  const py::tuple fields = make();
  return {.model = to_tree(fields[0]).toGenericDict(),
          .optimizer_class = fields[1].cast<std::string>(),
          .switches = fields[2].cast<std::vector<std::string>>(),
          .parameter_groups = fields[3].cast<std::vector<std::vector<at::Tensor>>>(),
          .optimizer = to_tree(fields[4]),
          .foreign_generators = to_tree(fields[5]),
          .extra = to_tree(fields[6])};
}

void save_state(const std::filesystem::path& folder, const Group& group, c10::Device device,
                py::handle collect) {
  with_os_errors(folder, [&] {
    const py::gil_scoped_release released;
    detail::save_state(folder, {.group = group, .device = device},
                       [&] { return state_from(collect); });
  });
}

void load_state(const std::filesystem::path& folder, const Group& group, c10::Device device,
                py::handle present, py::handle apply) {
  const py::gil_scoped_release released;
  detail::load_state(
      folder, {.group = group, .device = device}, [&] { return state_from(present); },
      [&](const RankState& saved) {
        const py::gil_scoped_acquire gil;
        apply(from_tree(saved.model), from_tree(saved.optimizer),
              from_tree(saved.foreign_generators), from_tree(saved.extra));
      });
}

}  // namespace

void bind_state(py::module_& module) {
  module.attr("MOST_STATE_DEPTH") = detail::kMostStateDepth;
  module.def("save_state", &save_state);
  module.def("load_state", &load_state);
}

}  // namespace refleet::python
