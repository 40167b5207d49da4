#include "train/state/saved_optimizer.h"

#include <ATen/core/functional.h>

#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/format.h"
#include "train/state/state_tree.h"

namespace refleet::detail {
namespace {

/// An archive's tree keeps each value in a tuple.
c10::IValue archived(const StateDict& archive, const std::string& key) {
  return archive.at(key).toTupleRef().elements().at(0);
}

}  // namespace

SavedOptimizer::SavedOptimizer(c10::IValue tree, StateReader& reader) : tree_(std::move(tree)) {
  if (!tree_.isGenericDict()) {
    return;
  }
  const StateDict top = tree_.toGenericDict();
  if (top.contains("refleet")) {
    fields_ = top.at("refleet");
  } else if (top.contains(kFieldsTreeKey)) {
    fields_ = decode_tree(bytes_of(reader.fetch(archived(top, kFieldsTreeKey).toTensor())),
                          c10::fmap(archived(top, kFieldsTensorsKey).toListRef(),
                                    [](const c10::IValue& item) { return item.toTensor(); }));
  }
  try {
    find_places();
  } catch (const c10::Error&) {
    places_.clear();
  } catch (const std::out_of_range&) {
    places_.clear();
  }
}

void SavedOptimizer::find_places() {
  const StateDict top = tree_.toGenericDict();
  if (!top.contains("param_groups") || !top.at("param_groups").isList()) {
    find_places_in_archive(top);
    return;
  }
  for (const c10::IValue& group : top.at("param_groups").toListRef()) {
    for (const c10::IValue& key : group.toGenericDict().at("params").toListRef()) {
      places_.push_back({.dict = top.at("state").toGenericDict(), .key = key});
    }
  }
}

void SavedOptimizer::find_places_in_archive(const StateDict& archive) {
  if (archive.contains("group_sizes")) {
    for (int group = 0; const c10::IValue& size : archived(archive, "group_sizes").toListRef()) {
      const StateDict own = archive.at(format("group_{}", group++)).toGenericDict();
      for (int index = 0; index < size.toInt() && own.contains(format("weight_{}_step", index));
           ++index) {
        places_.push_back({.dict = own, .key = format("weight_{}_", index), .is_prefix = true});
      }
    }
    return;
  }
  const StateDict groups = archive.at("param_groups").toGenericDict();
  for (int group = 0; groups.contains(format("param_groups/{}", group)); ++group) {
    const StateDict own = groups.at(format("param_groups/{}", group)).toGenericDict();
    for (int index = 0; own.contains(format("params/{}", index)); ++index) {
      places_.push_back({.dict = archive.at("state").toGenericDict(),
                         .key = archived(own, format("params/{}", index))});
    }
  }
}

void SavedOptimizer::set_fields(const StateDict& fields) {
  const StateDict top = tree_.toGenericDict();
  fields_ = fields;
  if (top.contains("refleet")) {
    top.insert_or_assign("refleet", fields);
    return;
  }
  std::vector<at::Tensor> tensors;
  const at::Tensor bytes = copy_bytes(encode_tree(fields, tensors));
  top.insert_or_assign(kFieldsTreeKey, c10::ivalue::Tuple::create(c10::IValue(bytes)));
  top.insert_or_assign(kFieldsTensorsKey, c10::ivalue::Tuple::create(c10::IValue(tensors)));
}

c10::IValue SavedOptimizer::state_at(std::size_t position) const {
  const auto& [dict, key, is_prefix] = places_.at(position);
  if (!is_prefix) {
    return dict.contains(key) ? dict.at(key) : c10::IValue();
  }
  const StateDict state = make_state_dict();
  for (const auto& entry : dict) {
    if (entry.key().toStringView().starts_with(key.toStringView())) {
      state.insert(entry.key(), entry.value());
    }
  }
  return state;
}

void SavedOptimizer::set_state_at(std::size_t position, const c10::IValue& state) const {
  const auto& [dict, key, is_prefix] = places_.at(position);
  if (!is_prefix) {
    state.isNone() ? void(dict.erase(key)) : void(dict.insert_or_assign(key, state));
    return;
  }
  for (const auto& entry : state_at(position).toGenericDict()) {
    std::ignore = dict.erase(entry.key());
  }
  dict.insert(key.toStringRef() + "step", c10::ivalue::Tuple::create(c10::IValue(0)));
  for (const auto& entry : state.isNone() ? make_state_dict() : state.toGenericDict()) {
    dict.insert_or_assign(entry.key(), entry.value());
  }
}

}  // namespace refleet::detail
