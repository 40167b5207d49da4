#include "ir/program.h"

#include <c10/util/StringUtil.h>

#include <utility>

#include "base/format.h"

namespace refleet::detail {
namespace {

std::string describe(const c10::IValue& item) {
  if (item.isTensor()) {
    return item.toTensor().defined() ? TensorMeta::of(item.toTensor()).type_name() : "None";
  }
  if (item.isList()) {
    return format("[{}]", describe_outcome(item.toListRef()));
  }
  // The shortest text that reads back as the same number.
  if (item.isDouble()) {
    return format("{}", item.toDouble());
  }
  if (item.isComplexDouble()) {
    return format("{}{:+}j", item.toComplexDouble().real(), item.toComplexDouble().imag());
  }
  return c10::str(item);
}

}  // namespace

bool CustomOp::is_still_defined() const {
  return c10::Dispatcher::singleton().findSchema(schema.operator_name()) == handle &&
         handle.schema() == schema;
}

Call::Call(const c10::OperatorHandle& op) : handle(op), name(op.operator_name().name) {
  if (const std::string& overload = op.operator_name().overload_name; !overload.empty()) {
    name.append(".").append(overload);
  }
}

const std::string& Op::name() const {
  static const std::string accumulate = "accumulate_grad";
  return is_call() ? call().name : accumulate;
}

std::string Op::label() const {
  return source.location.empty() ? name() : format("{} ({})", name(), source.location);
}

void Program::set_ops(std::vector<Op> new_ops) {
  ops = std::move(new_ops);
  for (Value& value : values) {
    value.producer = kNone;
  }
  for (OpId id = 0; id < std::ssize(ops); ++id) {
    for (const ValueId value : ops[id].made) {
      values[value].producer = id;
    }
  }
}

CapturedTensor CapturedTensor::of(const at::Tensor& tensor) {
  return {.tensor = WeakTensor(tensor.getIntrusivePtr()),
          .storage = tensor.storage().getWeakStorageImpl(),
          .meta = TensorMeta::of(tensor),
          .bytes = tensor.storage().nbytes(),
          .requires_grad = tensor.requires_grad()};
}

at::Tensor CapturedTensor::lock() const {
  const c10::Storage memory(storage.lock());
  if (!memory || memory.nbytes() != bytes) {
    return {};
  }
  if (!tensor) {
    return as_bytes(memory);
  }
  const at::Tensor found(tensor->lock());
  const bool unchanged = found.defined() && same_storage(found.storage(), memory) &&
                         TensorMeta::of(found) == meta && found.requires_grad() == requires_grad;
  return unchanged ? found : at::Tensor();
}

std::string describe_outcome(std::span<const c10::IValue> results) {
  std::string text;
  for (const c10::IValue& result : results) {
    text += (text.empty() ? "" : ", ") + describe(result);
  }
  return text;
}

}  // namespace refleet::detail
