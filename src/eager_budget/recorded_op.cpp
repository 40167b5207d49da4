#include "eager_budget/recorded_op.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backend/ops/mask_packing.h"
#include "base/format.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

void keep_if_made(const Op& op, ValueId value, const c10::Storage& storage,
                  std::vector<c10::Storage>& made) {
  if (const auto place = std::ranges::find(op.made, value); place != op.made.end()) {
    made[place - op.made.begin()] = storage;
  }
}

}  // namespace

RecordedOp RecordedOp::unpacking(const TensorRef& bits, const TensorRef& mask) {
  static const auto unpack =
      c10::Dispatcher::singleton().findSchemaOrThrow("refleet::unpack_mask", "");
  const std::int64_t numel = mask.meta.numel();
  RecordedOp recorded;
  recorded.op.kind = Call(unpack);
  recorded.op.call().arguments = {{}, 0, numel};
  recorded.op.operands = {{.ref = bits}};
  recorded.op.results = {{.value = mask.value, .meta = contiguous_meta(mask.meta.dtype, {numel})}};
  recorded.op.made = {mask.value};
  return recorded;
}

RecordedOp::Prepared RecordedOp::prepare(const std::function<c10::Storage(ValueId)>& take) const {
  std::vector<std::pair<ValueId, c10::Storage>> storages;
  const auto storage_of = [&](ValueId value) -> c10::Storage& {
    const auto known = std::ranges::find(storages, value, [](const auto& at) { return at.first; });
    return known != storages.end() ? known->second
                                   : storages.emplace_back(value, take(value)).second;
  };
  Prepared prepared{.made = std::vector<c10::Storage>(op.made.size())};
  for (const Write& write : op.writes) {
    c10::Storage& storage = storage_of(write.before);
    storage = storage.use_count() == 1 ? storage : clone_storage(storage);
    keep_if_made(op, write.after, storage, prepared.made);
  }
  prepared.stack = bind_operands(op, [&](const Operand& operand) {
    return make_operand(operand, storage_of(operand.ref.value));
  });
  return prepared;
}

void RecordedOp::run(Prepared& prepared) const {
  torch::jit::Stack& stack = prepared.stack;
  const DrawScope same_draws(draws, DrawScope::Generators::kUntouched);
  invoke(op.call(), stack);
  const auto keep_made = [&](ValueId value, const c10::Storage& storage) {
    keep_if_made(op, value, storage, prepared.made);
  };
  if (const TensorRef* changed = check_results(op, stack, keep_made)) {
    throw std::runtime_error(format(
        "{} no longer returned {} when the memory budget ran it again: a kernel before it is not "
        "deterministic. Call torch.use_deterministic_algorithms(True), or raise the budget.",
        op.call().handle.schema().name(), changed->meta.type_name()));
  }
}

std::optional<at::Tensor> pack_drawn_mask(const Op& op, const at::Tensor& result) {
  static const auto pack = c10::Dispatcher::singleton().findSchemaOrThrow("refleet::pack_mask", "");
  const TensorMeta meta = TensorMeta::of(result);
  const auto bytes = static_cast<std::int64_t>(result.storage().nbytes());
  if (op.call().handle.schema().name() != "aten::bernoulli_" ||
      !is_packable_mask(meta, result.device(), bytes)) {
    return std::nullopt;
  }
  torch::jit::Stack stack{
      make_tensor(result.storage(), contiguous_meta(meta.dtype, {meta.numel()}))};
  pack.callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace refleet::detail
