// The autocast and generator state that a region's replay must find as its first run did.
#pragma once

#include <ATen/core/Generator.h>

#include <vector>

#include "interop/autocast/autocast_scope.h"
#include "recompute/named_streams.h"

namespace refleet::detail {

class ReplayContext {
 public:
  /// Saves the present state.
  explicit ReplayContext(bool with_generators);

  /// Saves one more generator, unless it is saved already.
  void add(const at::Generator& generator);

  /// Installs this state, with no cache of casts, and returns the one that it replaced.
  [[nodiscard]] ReplayContext swap_in() const;
  void install() const;

 private:
  struct SavedGenerator {
    at::Generator generator;
    at::Generator state;
  };

  AutocastState autocast_ = AutocastState::current();
  /// Null if generators are not saved.
  NamedStreams streams_;
  std::vector<SavedGenerator> generators_;
};

}  // namespace refleet::detail
