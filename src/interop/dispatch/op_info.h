// What an op does beyond computing its results, read from its schema and tags.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

namespace refleet::detail {

/// What is true of some of ATen's ops, although neither their schemas nor their tags say so.
enum class OpFact : std::uint8_t {
  /// These four are described at the matching fields of OpInfo.
  kHidesRngState,
  kLiftsConstant,
  kOnlyAllocates,
  kIgnoresData,
  kRecordsStream,
  kResizes,
  /// The op returns a view, and its schema hides that from autograd.
  kUndeclaredView,
  /// The integers that the op returns are its operands' lengths, not their values.
  kFusedAttention,
  /// Its kernel on a GPU asserts that floating-point operands lie in a range.
  kAssertsOnValues,
  /// Its integer operands are seeds or indices from its own forward, so any are valid.
  kTakesAnyIntegers,
  kSoftmax,
  kConvolution,
  kBatchNorm,
};

/// `name` may have an overload, as in "aten::add.Tensor".
bool has_fact(std::string_view name, OpFact fact);

struct OpInfo {
  explicit OpInfo(const c10::OperatorHandle& op);

  /// Not ATen's or refleet's. Its tags may be incomplete and its kernel may have any effect.
  bool is_custom = false;
  /// Computes nothing: it informs a profiler or the allocator.
  bool is_marker = false;
  bool is_collective = false;
  /// Announces a tensor that was just built from host data.
  bool lifts_constant = false;
  /// Returns memory that nothing has written.
  bool only_allocates = false;
  /// Reads only the metadata of its tensor arguments.
  bool ignores_data = false;
  /// Makes a view, or changes its argument's shape or strides.
  bool only_views = false;
  bool may_use_rng = false;
  /// Keeps a random state outside any generator.
  bool hides_state = false;
  /// The position of the Generator argument, or -1.
  int generator_argument = -1;
};

/// Whether the call writes the argument's data. This covers ATen's ops whose schemas hide a write.
bool writes_argument(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments,
                     std::size_t position);

/// Whether tensors' values can decide the shapes of the call's results.
bool shapes_depend_on_values(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

/// Whether an attention call has a dropout rate of 0. Such ops are tagged as random all the same.
bool has_dropout_off(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

/// The overload that writes the same bits into a tensor appended to the arguments, even if that
/// tensor is also an argument with the result's shape and strides. `has_in_place_softmax` is the
/// backend's Feature of that name.
std::optional<c10::OperatorHandle> overwriting_overload(const c10::OperatorHandle& op,
                                                        std::span<const c10::IValue> arguments,
                                                        c10::IntArrayRef result_sizes,
                                                        c10::Device device,
                                                        bool has_in_place_softmax);

/// Whether the call only calls other ops, each of which autograd sees by itself.
bool is_only_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys);

}  // namespace refleet::detail
