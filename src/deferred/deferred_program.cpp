#include "deferred/deferred_program.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/interruption.h"
#include "compile/execute/executor.h"

namespace refleet::detail {
namespace {

/// By their numbers.
std::map<std::uint64_t, const DeferredOp*> ops_behind(std::span<const DeferredValue> values) {
  std::map<std::uint64_t, const DeferredOp*> found;
  std::vector<const DeferredOp*> open;
  for (const DeferredValue& value : values) {
    open.push_back(value.op.get());
  }
  while (!open.empty()) {
    const DeferredOp* op = open.back();
    open.pop_back();
    if (!found.emplace(op->number, op).second) {
      continue;
    }
    for (const DeferredOp::Source& source : op->sources) {
      if (const auto* value = std::get_if<DeferredValue>(&source)) {
        open.push_back(value->op.get());
      }
    }
  }
  return found;
}

/// A tile of this many rows spends nearly all its time on arithmetic, and not on reading weights.
constexpr std::int64_t kAmpleRowsOnHost = 256;
constexpr std::int64_t kAmpleRowsOnDevice = 2048;
/// So few tiles can sum a half-precision gradient with no float32 copy.
constexpr std::int64_t kFewTiles = 4;

/// Outside a budget's scope nothing is counted.
class NoMeter final : public MemoryMeter {
 public:
  [[nodiscard]] std::int64_t live() const override { return 0; }
  [[nodiscard]] std::int64_t peak() const override { return 0; }
  std::int64_t take_recent_peak() override { return 0; }
};

}  // namespace

DeferredProgram::DeferredProgram(std::span<const c10::Storage> storages) {
  std::vector<DeferredValue> values;
  for (const c10::Storage& storage : storages) {
    const auto is_same = [&](const c10::Storage& other) { return same_storage(storage, other); };
    if (auto value = deferred_value_of(storage); value && std::ranges::none_of(targets_, is_same)) {
      values.push_back(std::move(*value));
      targets_.push_back(storage);
    }
  }
  if (is_empty()) {
    return;
  }
  program_.device = targets_[0].device();
  root_ = values[0].op->root;
  for (const auto& [number, op] : ops_behind(values)) {
    append(*op);
  }
  for (const DeferredValue& value : values) {
    program_.outputs.push_back(program_.ops[op_ids_.at(value.op.get())].results[value.result]);
  }
}

ValueId DeferredProgram::add_input(const HeldOperand& held, c10::Device device,
                                   const DeferredOp& reader) {
  inputs_.push_back(held.bytes());
  if (!inputs_.back().defined()) {
    throw std::runtime_error(format(
        "this code needs the result of {}, which the memory budget has not computed under "
        "exact=False. It is too late for that now, since an operand of {} has changed, as a weight "
        "does in the optimizer's step. Read the result before that change, or use exact=True.",
        reader.root->label, reader.op.name()));
  }
  const auto value = static_cast<ValueId>(program_.values.size());
  program_.values.push_back({.origin = Value::Origin::kInput,
                             .bytes = inputs_.back().numel(),
                             .device = device,
                             .type_name = TensorMeta::of(inputs_.back()).type_name()});
  program_.inputs.push_back({.value = value, .final_value = value});
  return value;
}

void DeferredProgram::append(const DeferredOp& deferred) {
  Op op = deferred.op;
  for (Operand& operand : op.operands) {
    if (operand.ref.value == kNone) {
      continue;
    }
    const DeferredOp::Source& source = deferred.sources[operand.ref.value];
    if (const auto* value = std::get_if<DeferredValue>(&source)) {
      operand.ref.value = program_.ops[op_ids_.at(value->op.get())].results[value->result].value;
    } else {
      operand.ref.value =
          add_input(*std::get<std::shared_ptr<HeldOperand>>(source), operand.device, deferred);
      operand.ref.meta.offset = 0;
    }
  }
  const auto id = static_cast<OpId>(program_.ops.size());
  for (std::size_t index = 0; index < op.results.size(); ++index) {
    if (const std::int64_t bytes = deferred.result_bytes[index]; bytes > 0) {
      op.results[index].value = op.made.emplace_back(program_.values.size());
      program_.values.push_back({.bytes = bytes,
                                 .device = program_.device,
                                 .type_name = op.results[index].meta.type_name(),
                                 .producer = id});
    }
  }
  if (deferred.is_in_place) {
    op.writes.push_back({.before = op.operands[0].ref.value, .after = op.made[0]});
  }
  op_ids_.emplace(&deferred, id);
  program_.ops.push_back(std::move(op));
}

std::int64_t DeferredProgram::result_bytes() const {
  std::int64_t bytes = 0;
  for (const TensorRef& output : program_.outputs) {
    bytes += program_.counted_bytes(output.value);
  }
  return bytes;
}

TilePlan DeferredProgram::plan(std::int64_t tile_bytes) const {
  const std::int64_t rows =
      std::max(program_.device.is_cpu() ? kAmpleRowsOnHost : kAmpleRowsOnDevice,
               1 + ((root_->rows - 1) / kFewTiles));
  return plan_tiles(program_, inputs_, result_bytes(), tile_bytes,
                    rows * (root_->bytes / root_->rows));
}

void DeferredProgram::run(const TilePlan& plan, MemoryMeter* meter) const {
  // A program holds interruptions back as it ends, but here the step goes on.
  const auto restore = c10::make_scope_exit(
      [was_holding = holds_interruptions()] { hold_interruptions(was_holding); });
  NoMeter none;
  const auto outputs = std::get<std::vector<at::Tensor>>(
      execute(plan.program, plan.schedule, inputs_, {}, meter != nullptr ? *meter : none));
  for (std::size_t index = 0; index < targets_.size(); ++index) {
    const c10::Storage& computed = outputs[index].storage();
    TORCH_INTERNAL_ASSERT(computed.nbytes() >= targets_[index].nbytes());
    const bool is_ours = computed.use_count() == 1 && computed.resizable();
    fill_deferred_storage(targets_[index], is_ours ? computed : clone_storage(computed));
  }
}

}  // namespace refleet::detail
