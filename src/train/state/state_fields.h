// Lets each part of an optimizer list its state once, in list_state(), for both saving and loading.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

namespace refleet::detail {

/// The keys are strings or numbers.
using StateDict = c10::impl::GenericDict;

inline StateDict make_state_dict() {
  return StateDict(c10::AnyType::get(), c10::AnyType::get());
}

class StateFields {
 public:
  static StateFields saving() { return {make_state_dict(), /*loads=*/false}; }
  /// Listing a field that does not fit throws std::invalid_argument. Only commit() changes any.
  static StateFields loading(const StateDict& saved) { return {saved, /*loads=*/true}; }

  /// Returns the saved value.
  std::int64_t count(const std::string& name, std::int64_t& field);
  void flag(const std::string& name, bool& field);
  /// A value that must be the same when loading.
  void constant(const std::string& name, std::int64_t value);
  void real(const std::string& name, double& field);
  /// An optional tensor with the shape and dtype of `make()`. Returns whether one is saved.
  bool tensor(const std::string& name, at::Tensor& field, const std::function<at::Tensor()>& make);
  /// A tensor that always exists, and is loaded in place.
  void contents(const std::string& name, const at::Tensor& field);
  /// Runs `action` in commit(), to update what is derived from the fields.
  void after_loading(std::function<void()> action);
  /// While loading, throws if the condition is false.
  void require(bool holds, const std::string& otherwise) const;

  [[nodiscard]] bool loads() const { return loads_; }
  [[nodiscard]] const StateDict& dict() const { return dict_; }
  /// After saving: for each optional tensor that is absent, what makes one of its shape and dtype.
  [[nodiscard]] const auto& absent() const { return absent_; }
  /// Throws if the saved state has a field that was not listed.
  void require_no_others() const;
  void commit();

 private:
  StateFields(const StateDict& dict, bool loads) : dict_(dict), loads_(loads) {}

  /// When saving, stores `present`. Returns the saved value either way.
  c10::IValue save_or_find(const std::string& name, c10::IValue present);

  StateDict dict_;
  bool loads_;
  std::unordered_set<std::string> listed_;
  std::map<std::string, std::function<at::Tensor()>> absent_;
  std::vector<std::function<void()>> changes_;
};

}  // namespace refleet::detail
