#include "compile/capture/result_layouts.h"

#include <algorithm>
#include <utility>

#include "interop/tensor/fake_storage.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// A copy of the item, in which `convert` has replaced each tensor.
c10::IValue with_tensors_replaced(const c10::IValue& item,
                                  c10::function_ref<at::Tensor(const at::Tensor&)> convert) {
  if (item.isTensor()) {
    return convert(item.toTensor());
  }
  if (!item.isList()) {
    return item;
  }
  c10::impl::GenericList list(item.toList().elementType());
  for (const c10::IValue& element : item.toListRef()) {
    list.push_back(element.isTensor() ? c10::IValue(convert(element.toTensor())) : element);
  }
  return list;
}

template <typename Number>
void append_bytes(std::string& key, Number number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void append_layout(std::string& key, const TensorMeta& meta) {
  key += {static_cast<char>(meta.dtype), static_cast<char>(meta.sizes.size()),
          static_cast<char>(meta.conjugated), static_cast<char>(meta.negated)};
  for (std::size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    append_bytes(key, meta.sizes[axis]);
    append_bytes(key, meta.strides[axis]);
  }
}

void append_literal(std::string& key, const c10::IValue& literal) {
  if (literal.isNone() || (literal.isTensor() && !literal.toTensor().defined())) {
    key += 'n';
  } else if (literal.isInt()) {
    append_bytes(key += 'i', literal.toInt());
  } else if (literal.isDouble()) {
    append_bytes(key += 'd', literal.toDouble());
  } else if (literal.isBool()) {
    key += literal.toBool() ? 'y' : 'f';
  } else if (literal.isTensor()) {
    append_layout(key += 't', TensorMeta::of(literal.toTensor()));
  } else if (literal.isList()) {
    key += '[';
    for (const c10::IValue& element : literal.toListRef()) {
      append_literal(key, element);
    }
    key += ']';
  } else {
    key += c10::str(literal, ';');
  }
}

}  // namespace

std::string key_of_call(const Op& op) {
  const Call& call = op.call();
  std::string key = call.name;
  key += {static_cast<char>(call.mode.grad_enabled),
          static_cast<char>(call.mode.autocast.value_or(c10::ScalarType::Undefined))};
  for (const Operand& operand : op.operands) {
    key += {static_cast<char>(operand.argument), static_cast<char>(operand.device.type()),
            static_cast<char>(operand.device.index()), static_cast<char>(operand.requires_grad)};
    append_layout(key, operand.ref.meta);
  }
  for (const c10::IValue& argument : call.arguments) {
    append_literal(key, argument);
  }
  return key;
}

ResultLayouts::ResultLayouts(const Op& op, TracedOperands operands,
                             std::span<const c10::IValue> results) {
  using enum Result::Kind;
  std::vector<const c10::StorageImpl*> storages;
  const auto describe = [&](const at::Tensor& tensor) {
    Result& result = results_.emplace_back();
    if (is_literal(tensor) || unusual_kind(tensor) != nullptr) {
      storages.push_back(nullptr);
      return tensor;
    }
    const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    result = {.kind = kNew,
              .bytes = static_cast<std::int64_t>(storage->nbytes()),
              .device = tensor.device(),
              .meta = TensorMeta::of(tensor)};
    if (const auto earlier = std::ranges::find(storages, storage); earlier != storages.end()) {
      result.kind = kViewOfResult;
      result.index = static_cast<int>(earlier - storages.begin());
    }
    storages.push_back(storage);
    for (int index = 0; index < std::ssize(operands) && result.kind != kOperand; ++index) {
      const at::Tensor& operand = operands[index].tensor;
      if (operand.storage().unsafeGetStorageImpl() == storage) {
        result.kind = operand.is_same(tensor) ? kOperand : kViewOfOperand;
        result.index = index;
        result.meta.offset = tensor.storage_offset() - operand.storage_offset();
      }
    }
    return at::Tensor();
  };
  for (const c10::IValue& result : results) {
    skeleton_.push_back(with_tensors_replaced(result, describe));
  }
  for (int index = 0; index < std::ssize(operands); ++index) {
    const at::Tensor& operand = operands[index].tensor;
    if (operands[index].is_written && TensorMeta::of(operand) != op.operands[index].ref.meta) {
      resized_.push_back({.index = index,
                          .bytes = static_cast<std::int64_t>(operand.storage().nbytes()),
                          .meta = TensorMeta::of(operand)});
    }
  }
}

ResultLayouts::ResultLayouts(const Op& op, const OpProfile& profile) {
  using enum Result::Kind;
  for (const auto& [bytes, meta, device] : profile.results) {
    skeleton_.emplace_back(at::Tensor());
    if (op.call().handle.schema().is_mutable()) {
      results_.push_back({.kind = kOperand, .index = 0});
    } else {
      results_.push_back(
          {.kind = bytes == 0 ? kLiteral : kNew, .bytes = bytes, .device = device, .meta = meta});
    }
  }
}

void ResultLayouts::replay(const Op& op, TracedOperands operands, torch::jit::Stack& stack) const {
  for (const Result& resized : resized_) {
    const at::Tensor& tensor = operands[resized.index].tensor;
    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    if (std::cmp_greater(resized.bytes, storage.nbytes())) {
      // The tracer refuses to grow a storage that outlives the step, so that keeps its memory.
      if (operands[resized.index].buffer->outlives_step()) {
        refuse_resize(op.operands[resized.index].ref.meta.type_name());
      }
      turn_into_fake_storage(storage);
      storage.set_nbytes(resized.bytes);
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(resized.meta.sizes, resized.meta.strides);
  }
  torch::jit::drop(stack, op.call().arguments.size());
  c10::SmallVector<at::Tensor, 4> made;
  const auto make = [&](const at::Tensor& literal) -> at::Tensor {
    const Result& result = results_[made.size()];
    switch (result.kind) {
      case Result::Kind::kLiteral:
        return literal;
      case Result::Kind::kNew:
        return make_tensor(make_fake_storage(result.device, result.bytes), result.meta);
      case Result::Kind::kOperand:
        return operands[result.index].tensor;
      case Result::Kind::kViewOfResult:
        return make_tensor(made[result.index].storage(), result.meta);
      case Result::Kind::kViewOfOperand:
        break;
    }
    const at::Tensor& base = operands[result.index].tensor;
    TensorMeta meta = result.meta;
    meta.offset += base.storage_offset();
    return make_tensor(base.storage(), meta);
  };
  for (const c10::IValue& item : skeleton_) {
    stack.push_back(with_tensors_replaced(
        item, [&](const at::Tensor& literal) { return made.emplace_back(make(literal)); }));
  }
}

}  // namespace refleet::detail
