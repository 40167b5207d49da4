// Shows the ops that this thread's code calls, but not those that they call in turn. Unlike a tap
// it cannot change them, costs nothing to open, and any number of threads may have one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <span>
#include <vector>

namespace refleet::detail {

struct ObservedCall {
  std::span<const c10::IValue> arguments;
  /// The positions of the arguments whose data it writes.
  std::vector<int> written;
  bool ignores_data = false;
  bool lifts_constant = false;
};

/// No method may throw.
class OpListener {
 public:
  virtual ~OpListener() = default;
  virtual void before_op(const ObservedCall& call) = 0;
  virtual void after_op(std::span<const c10::IValue> results) = 0;
  /// Unlike the others, also for the ops within an op.
  virtual void after_write(const c10::StorageImpl* storage) = 0;
  /// For an op, at any depth, that draws from a state which no generator shows.
  virtual void before_hidden_rng_use() = 0;
  /// Code from torch.compile allocates with no op. What its ops are given as `out` is shown to
  /// after_op() first, as if an op had made it.
  virtual void before_compiled_code() = 0;
};

class OpCallback {
 public:
  /// The watches around this one see its ops too, unless it is `isolated`. `watcher` may be null.
  OpCallback(OpListener* watcher, bool isolated);
  OpCallback(const OpCallback&) = delete;
  OpCallback& operator=(const OpCallback&) = delete;
  ~OpCallback();

 private:
  friend struct RecordFunctionHooks;

  OpListener* watcher_;
  bool isolated_;
  OpCallback* outer_;
  bool in_op_ = false;
  int compiled_depth_ = 0;
  std::uint64_t callback_ = 0;
  bool was_recording_;
};

}  // namespace refleet::detail
