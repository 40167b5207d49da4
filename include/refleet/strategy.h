#pragma once

#include <string>
#include <vector>

namespace refleet {

/// Names ops whose results a marked region keeps. It matches a chain `pre_ops`, `main_ops`,
/// `suf_ops` in which each op reads the one before; only the `main_ops` are kept.
struct RefinedOpsPattern {
  std::vector<std::string> main_ops{};
  /// The most matches in each segment. Negative means all.
  int num = 0;
  std::vector<std::string> pre_ops{};
  std::vector<std::string> suf_ops{};
};

struct RecomputeConfigs {
  /// Modules, or in C++ NameScopes, whose results are kept. The ops up to each form a segment.
  std::vector<std::string> checkpoints{};
  /// Positions of segments, from 0, that are not recomputed.
  std::vector<int> no_recompute_segments{};
  std::vector<RefinedOpsPattern> refined_ops_patterns{};
};

/// Switches, each with a group of settings that counts only while it is on.
struct DistributedStrategy {
  bool recompute = false;
  RecomputeConfigs recompute_configs{};
};

}  // namespace refleet
