#include "compile/capture/kept_tensors.h"

#include <algorithm>
#include <exception>
#include <unordered_map>
#include <unordered_set>

#include "interop/tensor/fake_storage.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// More than this is likely to be local variables, which an exception's traceback holds.
constexpr std::int64_t kBudgetPerCachedByte = 4;

bool lacks_memory(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get() == nullptr;
}

/// By value: whether it depends on a trainable weight or a custom op, or is a dropout mask.
std::vector<bool> find_activations(const Program& program) {
  std::vector<bool> is_activation(program.values.size());
  for (const Op& op : program.ops) {
    const auto is_behind = [&](const Operand& operand) {
      const ValueId value = operand.ref.value;
      if (value == kNone) {
        return false;
      }
      const Op* producer = op.rng() != nullptr ? producer_of(program, value) : nullptr;
      return operand.requires_grad || is_activation[value] ||
             (producer != nullptr &&
              std::ranges::any_of(producer->operands, &Operand::requires_grad));
    };
    for (const ValueId value : op.made) {
      is_activation[value] = op.has_side_effect || op.source.in_backward ||
                             std::ranges::any_of(op.operands, is_behind);
    }
  }
  return is_activation;
}

/// Nothing else may use `source` afterwards.
void move_memory(const c10::Storage& target, const c10::Storage& source) {
  allow_data_access(*target.unsafeGetStorageImpl());
  target.set_nbytes(source.nbytes());
  target.set_data_ptr_noswap(source.set_data_ptr(c10::DataPtr(nullptr, source.device())));
}

}  // namespace

KeptTensors::KeptTensors(const Program& program, const Buffers& buffers,
                         c10::function_ref<bool(const Buffer&)> is_dummy) {
  for (const Buffer& buffer : buffers.all()) {
    const auto storage = buffer.outlives_step() ? nullptr : buffer.storages.back().lock();
    const Value& value = program.values[buffer.current];
    if (!storage || value.origin != Value::Origin::kOp || value.bytes == 0 ||
        buffer.is_uninitialized || !storage->resizable()) {
      continue;
    }
    if (is_dummy(buffer)) {
      turn_into_fake_storage(*storage);
    }
    // Only autograd holds what it has unpacked.
    if (!buffer.unpacked && value.producer < std::ssize(program.ops)) {
      tensors_.push_back({.value = buffer.current, .storage = buffer.storages.back()});
    }
  }
  if (!tensors_.empty()) {
    sources_ = buffers.sources();
  }
}

void KeptTensors::add_outputs(Program& program) const {
  for (const Kept& kept : tensors_) {
    program.outputs.push_back(whole_value(program, kept.value));
  }
}

bool KeptTensors::are_among(std::span<const TensorRef> outputs) const {
  std::unordered_set<ValueId> values;
  for (const TensorRef& output : outputs) {
    values.insert(output.value);
  }
  return std::ranges::all_of(
      tensors_, [&](ValueId value) { return values.contains(value); }, &Kept::value);
}

void KeptTensors::free_memory() const {
  for (const Kept& kept : tensors_) {
    if (const auto storage = kept.storage.lock()) {
      turn_into_fake_storage(*storage);
      forbid_use_without_values(*storage);
    }
  }
}

void KeptTensors::fill(std::span<const TensorRef> refs, std::span<at::Tensor> outputs) {
  const KernelScope kernels;
  std::unordered_map<ValueId, std::vector<at::Tensor*>> by_value;
  for (std::size_t index = 0; index < refs.size(); ++index) {
    by_value[refs[index].value].push_back(&outputs[index]);
  }
  for (const Kept& kept : std::exchange(tensors_, {})) {
    const c10::Storage target(kept.storage.lock());
    if (!target) {
      continue;
    }
    const std::vector<at::Tensor*>& sharing = by_value.at(kept.value);
    c10::Storage source = sharing.front()->storage();
    for (at::Tensor* output : sharing) {
      *output = make_tensor(target, TensorMeta::of(*output));
    }
    // A custom op may have kept its result, and a pass may have merged two values.
    move_memory(target, source.unique() && source.resizable() ? source : clone_storage(source));
  }
}

void KeptTensors::fill_caches(const Program& program, const Evaluator& evaluate,
                              const InferenceRule& rule) {
  if (tensors_.empty()) {
    return;
  }
  // What a share comes to is not known before the step has run to its end.
  const std::int64_t budget = rule.budget_percent > 0 ? kUnlimitedBytes : rule.budget_bytes;
  const std::vector<bool> is_left_out = find_activations(program);
  std::int64_t bytes_left = budget / kBudgetPerCachedByte;
  std::vector<ValueId> values;
  std::vector<c10::Storage> targets;
  for (const Kept& kept : std::exchange(tensors_, {})) {
    if (auto storage = kept.storage.lock(); storage && lacks_memory(*storage) &&
                                            !is_left_out[kept.value] &&
                                            program.values[kept.value].bytes <= bytes_left) {
      bytes_left -= program.values[kept.value].bytes;
      values.push_back(kept.value);
      targets.emplace_back(std::move(storage));
    }
  }
  try {
    const KernelScope kernels;
    const auto computed =
        values.empty() ? std::nullopt : compute_values(program, sources_, values, evaluate, budget);
    for (std::size_t index = 0; computed && index < values.size(); ++index) {
      move_memory(targets[index], clone_storage(computed->at(values[index])));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The step has failed already, maybe of the same cause, and that error is the one to report.
  }
}

}  // namespace refleet::detail
