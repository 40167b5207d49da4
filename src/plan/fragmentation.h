// What a schedule makes a device's caching allocator reserve.
#pragma once

#include <span>

#include "plan/graph.h"

namespace refleet::detail::plan {

/// The allocator starts with these free segments. Like torch's, it cuts each block from the start
/// of the smallest gap that holds it, and adds a segment if none does.
Bytes reserved_bytes(const Graph& graph, const Schedule& schedule, std::span<const Bytes> segments);

}  // namespace refleet::detail::plan
