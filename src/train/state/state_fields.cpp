#include "train/state/state_fields.h"

#include <c10/core/GradMode.h>

#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

bool fits(const c10::IValue& saved, const at::Tensor& like) {
  return saved.isTensor() &&
         (unusual_kind(saved.toTensor()) == nullptr) == (unusual_kind(like) == nullptr) &&
         saved.toTensor().sizes() == like.sizes() &&
         saved.toTensor().scalar_type() == like.scalar_type();
}

std::string mismatch_message(const std::string& name, const at::Tensor& like) {
  return format("its '{}' is not {}", name, TensorMeta::of(like).type_name());
}

}  // namespace

void StateFields::require(bool holds, const std::string& otherwise) const {
  if (loads_ && !holds) {
    throw std::invalid_argument(
        format("the saved optimizer state does not fit: {}. Set the strategy and the trainable "
               "parameters up as they were, and change them after loading",
               otherwise));
  }
}

c10::IValue StateFields::save_or_find(const std::string& name, c10::IValue present) {
  if (!loads_) {
    dict_.insert_or_assign(name, present);
    return present;
  }
  listed_.insert(name);
  require(dict_.contains(name), format("it has no '{}'", name));
  return dict_.at(name);
}

void StateFields::after_loading(std::function<void()> action) {
  if (loads_) {
    changes_.push_back(std::move(action));
  }
}

std::int64_t StateFields::count(const std::string& name, std::int64_t& field) {
  constexpr std::int64_t kMost = std::int64_t{1} << 62;
  const c10::IValue saved = save_or_find(name, field);
  require(saved.isInt() && saved.toInt() >= 0 && saved.toInt() < kMost,
          format("its '{}' is no count", name));
  after_loading([&field, saved] { field = saved.toInt(); });
  return saved.toInt();
}

void StateFields::flag(const std::string& name, bool& field) {
  const c10::IValue saved = save_or_find(name, field);
  require(saved.isBool(), format("its '{}' is neither true nor false", name));
  after_loading([&field, saved] { field = saved.toBool(); });
}

void StateFields::constant(const std::string& name, std::int64_t value) {
  const c10::IValue saved = save_or_find(name, value);
  require(saved.isInt() && saved.toInt() == value,
          c10::str("its '", name, "' is ", saved, ", not ", value));
}

void StateFields::real(const std::string& name, double& field) {
  const c10::IValue saved = save_or_find(name, field);
  require(saved.isDouble(), format("its '{}' is no real number", name));
  after_loading([&field, saved] { field = saved.toDouble(); });
}

bool StateFields::tensor(const std::string& name, at::Tensor& field,
                         const std::function<at::Tensor()>& make) {
  const c10::IValue saved =
      save_or_find(name, field.defined() ? c10::IValue(field) : c10::IValue());
  if (!loads_ && saved.isNone()) {
    absent_.emplace(name, make);
  }
  if (loads_ && !saved.isNone()) {
    const at::Tensor like = make();
    require(fits(saved, like), mismatch_message(name, like));
  }
  after_loading([&field, saved, make] {
    field = saved.isNone() ? at::Tensor() : make().copy_(saved.toTensor());
  });
  return !saved.isNone();
}

void StateFields::contents(const std::string& name, const at::Tensor& field) {
  const c10::IValue saved = save_or_find(name, field);
  require(fits(saved, field), mismatch_message(name, field));
  after_loading([field, saved] { field.copy_(saved.toTensor()); });
}

void StateFields::require_no_others() const {
  for (const auto& entry : dict_) {
    require(entry.key().isString() && listed_.contains(entry.key().toStringRef()),
            c10::str("it has '", entry.key(), "', which this optimizer has not"));
  }
}

void StateFields::commit() {
  const c10::NoGradGuard no_grad;
  for (const std::function<void()>& change : std::exchange(changes_, {})) {
    change();
  }
}

}  // namespace refleet::detail
