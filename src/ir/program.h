// The intermediate representation. A program is one training step, forward and backward, as a list
// of ops that read and make values. A capture writes it, passes rewrite it, and the executor runs
// it.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "interop/dispatch/op_info.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

using ValueId = std::int32_t;
using OpId = std::int32_t;
inline constexpr std::int32_t kNone = -1;

/// One version of the contents of one storage. A view only gives a value another shape, and an
/// in-place op makes a new value. So values never change, and any op can run again.
struct Value {
  enum class Origin : std::uint8_t { kInput, kConstant, kOp };

  Origin origin = Origin::kOp;
  std::int64_t bytes = 0;
  c10::Device device = c10::kCPU;
  /// The type of the first tensor seen on the storage, as in "f32[4, 8]". It is only for display.
  std::string type_name;
  /// The op that makes the value. kNone for inputs and constants, and once a pass has removed the
  /// op.
  OpId producer = kNone;
  c10::Storage constant;
};

/// A tensor: a value, seen with some shape and strides.
struct TensorRef {
  /// kNone for an undefined result, and for an operand whose data the op ignores.
  ValueId value = kNone;
  TensorMeta meta;
  bool operator==(const TensorRef&) const = default;
};

/// A tensor among an op's arguments.
struct Operand {
  int argument = 0;
  /// The place in a list argument, or kNone.
  int element = kNone;
  TensorRef ref;
  c10::Device device = c10::kCPU;
  bool requires_grad = false;
  bool operator==(const Operand&) const = default;
};

/// An in-place op reads the value `before`, and leaves the value `after` in the same storage.
struct Write {
  ValueId before = kNone;
  ValueId after = kNone;
  bool operator==(const Write&) const = default;
};

/// A random op takes a generator from one numbered state to another. The executor keeps each state,
/// so that the op draws the same numbers when it runs again.
struct RngUse {
  int generator = 0;
  int state_before = 0;
  int state_after = 0;
  /// The position of the op's Generator argument, or kNone.
  int argument = kNone;
  bool operator==(const RngUse&) const = default;
};

/// For an op that tiling has made: the group of ops that were tiled together, and which of their
/// tiles this op computes.
struct Tile {
  int group = kNone;
  int index = 0;
  bool operator==(const Tile&) const = default;
};

/// A call of an operator of the dispatcher.
struct Call {
  explicit Call(const c10::OperatorHandle& op);

  c10::OperatorHandle handle;
  /// With the overload, as in "aten::add.Tensor".
  std::string name;
  /// With None in place of each operand.
  std::vector<c10::IValue> arguments;
  OpMode mode;
  std::optional<RngUse> rng;
};

/// Adds the op's one operand to the gradient of an input, as autograd's node of this name does.
struct AccumulateGrad {
  int input = kNone;
};

/// Where an op comes from. An op that a pass makes inherits this from the op that it replaces.
struct OpSource {
  /// A line of the user's code, or in backward the name of the autograd node.
  std::string location;
  /// The module or NameScope that ran the op, or in backward its forward op.
  std::string module;
  bool in_backward = false;
  /// The checkpointed segment of a forward op, and whether the op's results are kept all the same.
  int recompute_id = kNone;
  bool excluded_from_recompute = false;
  Tile tile;
};

struct OpCost {
  double seconds = 0;
  /// What the kernel allocates and frees again while it runs.
  std::int64_t temporary_bytes = 0;
  /// The op has not run at this size, so both figures are guesses.
  bool is_estimated = false;
};

struct Op {
  [[nodiscard]] bool is_call() const { return std::holds_alternative<Call>(kind); }
  /// Throws std::bad_variant_access for an op of another kind.
  [[nodiscard]] Call& call() { return std::get<Call>(kind); }
  [[nodiscard]] const Call& call() const { return std::get<Call>(kind); }
  /// The input that an AccumulateGrad adds to, or kNone for an op of another kind.
  [[nodiscard]] int grad_input() const {
    return is_call() ? kNone : std::get<AccumulateGrad>(kind).input;
  }

  /// These four answer for every kind.
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const RngUse* rng() const {
    return is_call() && call().rng ? &*call().rng : nullptr;
  }
  [[nodiscard]] bool has(OpFact fact) const { return has_fact(name(), fact); }
  /// The name and the location, for messages.
  [[nodiscard]] std::string label() const;

  std::variant<AccumulateGrad, Call> kind;
  std::vector<Operand> operands;
  std::vector<Write> writes;
  /// Every tensor that the op returns, lists flattened.
  std::vector<TensorRef> results;
  /// The values that the op makes: new storages, and new versions of those that it writes.
  std::vector<ValueId> made;

  /// What the step's code saw of the results, if that can depend on tensors' values, as the number
  /// from item() does. The rest of the program is right only while the op shows the same.
  std::optional<std::string> guard;
  /// The op may have an effect that we cannot see, so it is never removed or repeated.
  bool has_side_effect = false;
  /// The capture inferred the results' shapes and did not run the op, so it never saw their values.
  bool is_inferred = false;

  OpSource source;
  OpCost cost;
  /// For the report: what the plain step holds while the op runs, and the size of a value that the
  /// op packs.
  std::int64_t plain_bytes = 0;
  std::int64_t packs_bytes = 0;
};

/// A tensor that exists before the step. Those that share a storage share a value.
struct Input {
  ValueId value = kNone;
  /// The value that the step leaves in the storage.
  ValueId final_value = kNone;
  bool bumps_version = false;
  bool operator==(const Input&) const = default;
};

/// A generator that the step draws from, with the states in which the step finds and leaves it.
struct GeneratorUse {
  at::Generator generator;
  int initial_state = 0;
  int final_state = 0;
  bool operator==(const GeneratorUse&) const = default;
};

/// An input that was no argument or parameter: the step's code found it in a closure or a global.
/// It is held weakly, and read anew at each run for as long as its owner keeps it.
struct CapturedTensor {
  static CapturedTensor of(const at::Tensor& tensor);

  /// Undefined if the tensor is gone, or is no longer what was captured.
  [[nodiscard]] at::Tensor lock() const;

  /// Empty if the step saw only a passing alias of the storage.
  std::optional<WeakTensor> tensor;
  WeakStorage storage;
  TensorMeta meta;
  std::size_t bytes = 0;
  bool requires_grad = false;
};

/// Where a module or a NameScope ended, among the ops as they were captured.
struct ScopeEnd {
  std::string name;
  OpId ops_before = 0;
};

/// An op from outside ATen. Its library may be unloaded, and the handle then dangles.
struct CustomOp {
  explicit CustomOp(const c10::OperatorHandle& op) : handle(op), schema(op.schema()) {}

  [[nodiscard]] bool is_still_defined() const;

  c10::OperatorHandle handle;
  c10::FunctionSchema schema;
};

struct Program {
  /// Replaces the ops, and points each value at its producer's new place.
  void set_ops(std::vector<Op> new_ops);
  /// What the value takes of the budget: its size if it is on the program's device, and else
  /// nothing.
  [[nodiscard]] std::int64_t counted_bytes(ValueId value) const {
    return values[value].device == device ? values[value].bytes : 0;
  }

  std::vector<Value> values;
  /// In the order in which they were captured.
  std::vector<Op> ops;
  /// The caller's tensors, then the captured ones.
  std::vector<Input> inputs;
  std::vector<CapturedTensor> captured;
  std::vector<ScopeEnd> scope_ends;
  /// By name. They are checked before each run.
  std::map<std::string, CustomOp> custom_ops;
  std::vector<GeneratorUse> generators;
  int generator_states = 0;
  /// The loss first.
  std::vector<TensorRef> outputs;
  /// The device whose memory the budget limits.
  c10::Device device = c10::kCPU;
};

/// What a guard compares: the numbers among an op's results, and the types of its tensors.
std::string describe_outcome(std::span<const c10::IValue> results);

}  // namespace refleet::detail
