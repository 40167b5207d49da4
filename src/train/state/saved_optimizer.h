// Finds each parameter's state, and the strategy's fields, in the tree that an optimizer has saved.
// That is a Python state_dict(), or the archive of one of LibTorch's or refleet's C++ optimizers.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstddef>
#include <string>
#include <vector>

#include "train/state/state_fields.h"
#include "train/state/state_file.h"

namespace refleet::detail {

/// Where a C++ optimizer's archive has the strategy's fields, as encode_tree() gives them.
inline constexpr const char* kFieldsTreeKey = "refleet_tree";
inline constexpr const char* kFieldsTensorsKey = "refleet_tensors";

/// The setters change the tree in place. A tree of any other form has no fields, and its states
/// throw.
class SavedOptimizer {
 public:
  SavedOptimizer(c10::IValue tree, StateReader& reader);

  [[nodiscard]] const c10::IValue& tree() const { return tree_; }
  /// None if it was saved by a plain optimizer.
  [[nodiscard]] const c10::IValue& fields() const { return fields_; }
  void set_fields(const StateDict& fields);
  /// `position` counts through all groups. None stands for no state.
  [[nodiscard]] c10::IValue state_at(std::size_t position) const;
  void set_state_at(std::size_t position, const c10::IValue& state) const;

 private:
  /// A parameter's state is under `key`, or for Lars and Lamb under all keys that start with it.
  struct Place {
    StateDict dict;
    c10::IValue key;
    bool is_prefix = false;
  };

  void find_places();
  void find_places_in_archive(const StateDict& archive);

  c10::IValue tree_;
  c10::IValue fields_;
  std::vector<Place> places_;
};

}  // namespace refleet::detail
