#include <pybind11/stl/filesystem.h>

#include <string>
#include <tuple>
#include <vector>

#include "python/bindings.h"
#include "python/python_objects.h"
#include "train/optimizer_core.h"
#include "train/state/state_fields.h"
#include "train/state/state_tree.h"
#include "train/state/training_state.h"

namespace refleet::python {
namespace {

using detail::RankState;

/// `make` returns a RankState's fields as a tuple.
RankState state_from(py::handle make) {
  return run_python([&] {
    const py::tuple fields = make();
    using Cut = std::tuple<at::Tensor, at::Tensor, std::int64_t>;
    RankState state{.model = to_tree(fields[0]).toGenericDict(),
                    .optimizer_class = fields[1].cast<std::string>(),
                    .switches = fields[2].cast<std::vector<std::string>>(),
                    .parameter_groups = fields[3].cast<std::vector<std::vector<at::Tensor>>>(),
                    .optimizer = to_tree(fields[4]),
                    .host_generators = to_tree(fields[5]),
                    .extra = to_tree(fields[6]),
                    .cuts = c10::fmap(fields[8].cast<std::vector<Cut>>(),
                                      [](const Cut& cut) {
                                        return std::make_from_tuple<detail::CutTensor>(cut);
                                      }),
                    .shards = fields[9].cast<int>()};
    if (auto* core = fields[7].cast<detail::OptimizerCore*>()) {
      core->describe(state);
    }
    return state;
  });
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
        run_python([&] {
          apply(from_tree(saved.model), from_tree(saved.optimizer),
                from_tree(saved.host_generators), from_tree(saved.extra));
        });
      });
}

}  // namespace

c10::IValue to_tree(py::handle object) {
  if (object.is_none()) {
    return {};
  }
  if (py::isinstance<py::bool_>(object)) {
    return object.cast<bool>();
  }
  if (py::isinstance<py::int_>(object)) {
    return object.cast<std::int64_t>();
  }
  if (py::isinstance<py::float_>(object)) {
    return object.cast<double>();
  }
  if (py::isinstance<py::str>(object)) {
    return object.attr("encode")("utf-8", "surrogateescape").cast<std::string>();
  }
  if (py::isinstance<py::dict>(object)) {
    const detail::StateDict entries = detail::make_state_dict();
    for (const auto& [key, value] : object.cast<py::dict>()) {
      entries.insert(to_tree(key), to_tree(value));
    }
    return entries;
  }
  if (!py::isinstance<py::list>(object) && !py::isinstance<py::tuple>(object)) {
    return object.cast<at::Tensor>();
  }
  const c10::impl::GenericList items(c10::AnyType::get());
  for (const py::handle item : object) {
    items.push_back(to_tree(item));
  }
  return py::isinstance<py::list>(object) ? c10::IValue(items)
                                          : c10::ivalue::Tuple::create(items.vec());
}

py::object from_tree(const c10::IValue& tree) {
  if (tree.isNone()) {
    return py::none();
  }
  if (tree.isBool()) {
    return py::bool_(tree.toBool());
  }
  if (tree.isInt()) {
    return py::int_(tree.toInt());
  }
  if (tree.isDouble()) {
    return py::float_(tree.toDouble());
  }
  if (tree.isString()) {
    return py::bytes(tree.toStringRef()).attr("decode")("utf-8", "surrogateescape");
  }
  if (tree.isTensor()) {
    return py::cast(tree.toTensor());
  }
  if (tree.isGenericDict()) {
    py::dict entries;
    for (const auto& entry : tree.toGenericDict()) {
      entries[from_tree(entry.key())] = from_tree(entry.value());
    }
    return entries;
  }
  py::list items;
  for (const c10::IValue& item : detail::items_of(tree)) {
    items.append(from_tree(item));
  }
  return tree.isList() ? py::object(items) : py::tuple(items);
}

void bind_state(py::module_& module) {
  module.attr("MOST_STATE_DEPTH") = detail::kMostStateDepth;
  module.def("save_state", &save_state);
  module.def("load_state", &load_state);
}

}  // namespace refleet::python
