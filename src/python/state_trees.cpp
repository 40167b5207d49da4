#include "python/state_trees.h"

#include <string>

#include "train/state/state_fields.h"

namespace py = pybind11;

namespace refleet::python {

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
  for (const c10::IValue& item :
       tree.isList() ? tree.toListRef() : tree.toTupleRef().elements().asArrayRef()) {
    items.append(from_tree(item));
  }
  return tree.isList() ? py::object(items) : py::tuple(items);
}

}  // namespace refleet::python
