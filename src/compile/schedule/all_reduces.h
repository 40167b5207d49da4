// Data parallelism in a program: all-reduce ops among those of backward.
#pragma once

#include <string>
#include <vector>

#include "ir/schedule.h"

namespace refleet::detail {

struct ReducedBucket {
  std::vector<int> weights;
  std::string text;
};

/// Each bucket's op goes after its last gradient and after the bucket before it. So any plan, of
/// any program, starts them in the given order, and none before the last guard.
void add_all_reduces(Schedule& schedule, const std::vector<ReducedBucket>& buckets);

}  // namespace refleet::detail
