// Lets each stage list its lasting state once, for saving and for loading.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace refleet::detail {

/// With text or numbers for keys.
using StateDict = c10::impl::GenericDict;

inline StateDict make_state_dict() {
  return StateDict(c10::AnyType::get(), c10::AnyType::get());
}

class StateFields {
 public:
  static StateFields saving() { return {make_state_dict(), /*loads=*/false}; }
  /// Each field is checked as it is listed, and throws std::invalid_argument. Nothing changes
  /// before commit().
  static StateFields loading(const StateDict& saved) { return {saved, /*loads=*/true}; }

  /// These two return the saved value.
  std::int64_t count(const std::string& name, std::int64_t& field);
  bool flag(const std::string& name, bool& field);
  /// The saved value must be the same.
  void constant(const std::string& name, std::int64_t value);
  void real(const std::string& name, double& field);
  /// Returns whether the saved one is defined. It then has the shape and dtype that `make` gives.
  bool tensor(const std::string& name, at::Tensor& field, const std::function<at::Tensor()>& make);
  /// Loaded in place.
  void contents(const std::string& name, const at::Tensor& field);
  /// For what follows from the fields.
  void after_loading(std::function<void()> action);
  /// Throws if the condition does not hold of a state that is being loaded.
  void require(bool holds, const std::string& otherwise) const;

  [[nodiscard]] bool loads() const { return loads_; }
  [[nodiscard]] const StateDict& dict() const { return dict_; }
  /// Throws if the saved state has a field that was not listed.
  void require_no_others() const;
  void commit();

 private:
  StateFields(const StateDict& dict, bool loads) : dict_(dict), loads_(loads) {}

  /// The saved value, after saving `present`.
  c10::IValue reducer(const std::string& name, c10::IValue present);

  StateDict dict_;
  bool loads_;
  std::vector<std::string> listed_;
  std::vector<std::function<void()>> changes_;
};

}  // namespace refleet::detail
