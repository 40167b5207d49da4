// Applies cast lists above autocast, whose own lists are fixed when torch is compiled.
#pragma once

#include <c10/core/DispatchKey.h>

#include <memory>
#include <optional>

namespace refleet::detail {

class CastLists;

/// It ranks above autocast and autograd, and torch itself leaves it unused.
inline constexpr c10::DispatchKey kCastKey = c10::DispatchKey::DeferredInit;

/// Call before lists are first installed. Throws std::runtime_error if the key is taken.
void claim_cast_key();

/// The lists of this thread. They count only while autocast is on.
struct ActiveCastLists {
  static ActiveCastLists current();
  void install() const;

  std::shared_ptr<const CastLists> lists;
  /// Set inside a backward that began in the lists' scope: the graph task of that scope.
  std::optional<int> waiting_for_task;
};

}  // namespace refleet::detail
