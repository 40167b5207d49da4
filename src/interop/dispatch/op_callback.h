// Reports the ops that this thread's code calls, but not those that they call in turn. It uses
// RecordFunction: unlike a DispatchMode it cannot change an op, but it costs nothing to open.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <span>
#include <vector>

namespace refleet::detail {

struct OpInfo;

struct ObservedCall {
  const c10::OperatorHandle& op;
  const OpInfo& info;
  std::span<const c10::IValue> arguments;
  /// The positions of the arguments whose data it writes.
  std::vector<int> written;
};

/// No method may throw.
class OpListener {
 public:
  virtual ~OpListener() = default;
  virtual void before_op(const ObservedCall& call) = 0;
  virtual void after_op(std::span<const c10::IValue> results) = 0;
  /// Unlike the two above, this is also called for the ops within an op.
  virtual void after_write(const c10::StorageImpl* storage) = 0;
  /// Called for an op, at any depth, that draws from a random state outside any generator.
  virtual void before_hidden_rng_use() = 0;
  /// Code from torch.compile allocates with no op. What its ops are given as `out` is shown to
  /// after_op() first, as if an op had made it.
  virtual void before_compiled_code() = 0;
};

class OpCallback {
 public:
  /// Enclosing callbacks see its ops too, unless it is `isolated`. `listener` may be null.
  OpCallback(OpListener* listener, bool isolated);
  OpCallback(const OpCallback&) = delete;
  OpCallback& operator=(const OpCallback&) = delete;
  ~OpCallback();

 private:
  friend struct RecordFunctionHooks;

  OpListener* listener_;
  bool isolated_;
  OpCallback* outer_;
  bool in_op_ = false;
  int compiled_depth_ = 0;
  std::uint64_t callback_ = 0;
  bool was_recording_;
};

}  // namespace refleet::detail
