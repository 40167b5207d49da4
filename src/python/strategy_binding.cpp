// Settings pass between the languages as nested dicts, whose types Python has already checked.
#include <refleet/strategy.h>

#include <algorithm>
#include <array>

#include "compile/passes/mark_segments.h"
#include "interop/nearest_name.h"
#include "python/bindings.h"
#include "python/python_objects.h"
#include "train/strategy/strategy_keys.h"
#include "train/strategy/strategy_text.h"

namespace refleet::python {
namespace {

using detail::Setting;
using detail::SettingKey;
using Type = SettingKey::Type;

const char* type_name(const SettingKey& key) {
  // In the order of SettingKey::Type.
  constexpr std::array kNames{"bool",  "int", "float", "str",   "budget",
                              "dtype", "str", "dict",  "unread"};
  return kNames.at(static_cast<int>(key.type));
}

Setting from_python(const SettingKey& key, py::handle object, bool is_list) {
  Setting setting{.name = key.name};
  if (is_list) {
    for (const py::handle item : object) {
      setting.parts.push_back(from_python(key, item, false));
    }
  } else if (key.type == Type::kGroup) {
    for (const SettingKey& part : key.keys) {
      if (part.type != Type::kUnread && object.contains(part.name)) {
        setting.parts.push_back(from_python(part, object[part.name.c_str()], part.is_list));
      }
    }
  } else if (key.type == Type::kBool) {
    setting.value = object.cast<bool>();
  } else if (key.type == Type::kInt) {
    setting.value = object.cast<int>();
  } else if (key.type == Type::kReal) {
    setting.value = object.cast<double>();
  } else {
    // A budget may also be None or a number.
    setting.value = object.is_none() ? key.initial : std::string(py::str(object));
  }
  return setting;
}

Setting from_python(const py::dict& settings) {
  return from_python(detail::strategy_key(), settings, false);
}

py::object to_python(const SettingKey& key, const Setting& setting, bool is_list) {
  if (is_list) {
    py::list items;
    for (const Setting& item : setting.parts) {
      items.append(to_python(key, item, false));
    }
    return items;
  }
  if (key.type != Type::kGroup) {
    return py::cast(setting.value);
  }
  py::dict group;
  for (const Setting& part : setting.parts) {
    const SettingKey& part_key = *detail::find_named(key.keys, part.name);
    group[part.name.c_str()] = to_python(part_key, part, part_key.is_list);
  }
  return group;
}

void save(const py::dict& settings, const std::string& path) {
  with_os_errors(path, [&] { detail::save_settings(from_python(settings), path); });
}

py::object load(const py::dict& settings, const std::string& path) {
  return to_python(detail::strategy_key(), detail::load_settings(from_python(settings), path),
                   false);
}

}  // namespace

void bind_strategy(py::module_& module) {
  py::class_<SettingKey>(module, "SettingKey")
      .def_readonly("name", &SettingKey::name)
      .def_property_readonly("type", &type_name)
      .def_readonly("is_list", &SettingKey::is_list)
      .def_readonly("initial", &SettingKey::initial)
      .def_readonly("keys", &SettingKey::keys);
  py::class_<DistributedStrategy>(module, "Strategy")
      .def(py::init(
          [](const py::dict& settings) { return detail::strategy_from(from_python(settings)); }))
      .def_static("root_key", &detail::strategy_key, py::return_value_policy::reference)
      .def_static("table",
                  [](const py::dict& settings) { return detail::to_table(from_python(settings)); })
      .def_static(
          "prototxt",
          [](const py::dict& settings) { return detail::to_prototxt(from_python(settings)); })
      .def_static("save", &save)
      .def_static("load", &load);
  module.def("nearest_name", &detail::nearest_name);
  module.def("choose_segments", &detail::choose_segments);
  module.def("require_known", [](const std::vector<std::string>& names,
                                 const std::vector<py::str>& known, const std::string& role) {
    std::vector<std::string> printed(known.size());
    std::ranges::transform(known, printed.begin(), printable);
    detail::require_known(names, printed, role);
  });
}

}  // namespace refleet::python
