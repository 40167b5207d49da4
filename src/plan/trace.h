// The record of one eager step, as plain data: its op calls, their values, and memory events.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "plan/graph.h"

namespace refleet::detail::plan {

struct Trace {
  static constexpr NodeId kPinned = -1;

  struct Value {
    Bytes bytes = 0;
    /// The call that can rematerialize the value. A pinned value has none, and is never evicted.
    NodeId producer = kPinned;
    std::vector<NodeId> readers{};
  };

  struct Call {
    double cost = 0;
    Bytes temporary = 0;
    std::vector<ValueId> inputs{};
    std::vector<ValueId> outputs{};
  };

  struct Event {
    enum class Kind : std::uint8_t {
      /// The call `id` has run. For the other kinds, `id` is a value.
      kCall,
      /// Only autograd still holds the value, so it may be evicted until backward uses it.
      kIdle,
      kUse,
      kFree,
    };

    Kind kind = Kind::kCall;
    std::int32_t id = 0;
    /// Without evictions: the bytes live just after the event, and their peak until the next.
    Bytes bytes = 0;
    Bytes peak = 0;
  };

  std::vector<Value> values;
  std::vector<Call> calls;
  std::vector<Event> events;
};

/// Searches a trace through absent (evicted or freed) values. A result lasts until the next search.
class Walker {
 public:
  static constexpr std::size_t kAll = std::numeric_limits<std::size_t>::max();

  /// The calls that rematerialize the value, in running order. It stops at about `most` calls.
  template <typename IsAbsent>
  const std::vector<NodeId>& calls_behind(const Trace& trace, ValueId value,
                                          const IsAbsent& is_absent, std::size_t most = kAll) {
    begin(trace);
    visit(trace.values[value].producer);
    for (std::size_t next = 0; next < calls_.size() && calls_.size() < most; ++next) {
      for (const ValueId input : trace.calls[calls_[next]].inputs) {
        if (trace.values[input].producer != Trace::kPinned && is_absent(input)) {
          visit(trace.values[input].producer);
        }
      }
    }
    std::ranges::sort(calls_);
    return calls_;
  }

  /// The calls whose absent results depend on the value.
  template <typename IsAbsent>
  const std::vector<NodeId>& calls_ahead(const Trace& trace, ValueId value,
                                         const IsAbsent& is_absent, std::size_t most) {
    const auto visit_readers = [&](ValueId read) {
      for (const NodeId reader : trace.values[read].readers) {
        if (calls_.size() < most && std::ranges::any_of(trace.calls[reader].outputs, is_absent)) {
          visit(reader);
        }
      }
    };
    begin(trace);
    visit_readers(value);
    for (std::size_t next = 0; next < calls_.size() && calls_.size() < most; ++next) {
      for (const ValueId output : trace.calls[calls_[next]].outputs) {
        if (is_absent(output)) {
          visit_readers(output);
        }
      }
    }
    return calls_;
  }

 private:
  void begin(const Trace& trace) {
    visited_in_.resize(trace.calls.size());
    calls_.clear();
    ++search_;
  }

  void visit(NodeId call) {
    if (visited_in_[call] != search_) {
      visited_in_[call] = search_;
      calls_.push_back(call);
    }
  }

  std::vector<std::uint64_t> visited_in_;
  std::uint64_t search_ = 0;
  std::vector<NodeId> calls_;
};

}  // namespace refleet::detail::plan
