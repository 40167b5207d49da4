#pragma once

#include <c10/core/ScalarType.h>
#include <refleet/budget.h>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace refleet {

/// float16 or bfloat16, by name or as torch's constant. Anything else throws
/// std::invalid_argument.
class HalfType {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  HalfType() = default;
  HalfType(c10::ScalarType type);
  HalfType(std::string_view name);
  HalfType(const char* name) : HalfType(std::string_view(name)) {}
  HalfType(const std::string& name) : HalfType(std::string_view(name)) {}
  operator c10::ScalarType() const { return type_; }
  // NOLINTEND(google-explicit-constructor)

 private:
  c10::ScalarType type_ = c10::kHalf;
};

struct AmpConfigs {
  double init_loss_scaling = 32768;
  /// Both count updates in a row.
  int incr_every_n_steps = 1000;
  int decr_every_n_nan_or_inf = 2;
  double incr_ratio = 2;
  double decr_ratio = 0.8;
  bool use_dynamic_loss_scaling = true;
  /// Ops that run in half precision, and ops that run in float32, whatever autocast would do.
  std::vector<std::string> custom_white_list{};
  std::vector<std::string> custom_black_list{};
  /// The weights become half precision, and the optimizer updates float32 copies.
  bool use_pure_fp16 = false;
  /// The same, in bfloat16 whatever `dtype` is.
  bool use_pure_bf16 = false;
  /// The loss is scaled only for float16.
  HalfType dtype{};
};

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
  /// In eager mode, regions keep their inputs off the device.
  bool enable_offload = false;
  /// As compile()'s options of these names.
  Budget memory_budget{};
  bool exact = true;
};

struct GradientMergeConfigs {
  int k_steps = 1;
  /// False sums the micro-batches' gradients.
  bool avg = true;
};

struct GradientScaleConfigs {
  /// Over ranks: "avg", or "sum" (which "customized" also means).
  std::string scale_strategy = "avg";
};

struct LarsConfigs {
  double lars_coeff = 0.001;
  double lars_weight_decay = 0.0005;
  double epsilon = 0;
  /// Parameters whose names contain one of these.
  std::vector<std::string> exclude_from_weight_decay{};
};

struct LambConfigs {
  double lamb_weight_decay = 0.01;
  /// Parameters whose names contain one of these.
  std::vector<std::string> exclude_from_weight_decay{};
};

struct DgcConfigs {
  /// Updates before this one, counted from 0, are dense.
  int rampup_begin_step = 0;
  /// The sparsities take turns over this many updates, and the last one stays.
  int rampup_step = 1;
  /// Empty means {0.999}.
  std::vector<double> sparsity{};
};

struct LocalSgdConfigs {
  int k_steps = 1;
  /// Weights are averaged after every update up to this one, counted from 1.
  int begin_step = 1;
};

struct AdaptiveLocalSgdConfigs {
  int init_k_steps = 1;
  int begin_step = 1;
};

/// Switches, each with a group of settings that counts only while it is on.
struct DistributedStrategy {
  bool amp = false;
  AmpConfigs amp_configs{};
  bool recompute = false;
  RecomputeConfigs recompute_configs{};
  bool gradient_merge = false;
  GradientMergeConfigs gradient_merge_configs{};
  bool lars = false;
  LarsConfigs lars_configs{};
  bool lamb = false;
  LambConfigs lamb_configs{};
  bool dgc = false;
  DgcConfigs dgc_configs{};
  bool localsgd = false;
  LocalSgdConfigs localsgd_configs{};
  bool adaptive_localsgd = false;
  AdaptiveLocalSgdConfigs adaptive_localsgd_configs{};
  bool fp16_allreduce = false;

  /// A program runs in its captured order, with only the rewrites that this strategy asks for.
  bool without_graph_optimization = false;
  /// False reduces each gradient by itself.
  bool fuse_all_reduce_ops = true;
  int fuse_grad_size_in_MB = 32;  // NOLINT(readability-identifier-naming)
  /// The size of the bucket that backward completes last, whose reduction nothing hides.
  double last_comm_group_size_MB = 1;  // NOLINT(readability-identifier-naming)
  GradientScaleConfigs gradient_scale_configs{};

  /// Writes the settings that differ from their defaults, in Fleet's text format.
  void save_to_prototxt(const std::filesystem::path& path) const;
  /// Takes the settings that the file has, all or none. Throws std::invalid_argument.
  void load_from_prototxt(const std::filesystem::path& path);
};

/// As a table.
std::ostream& operator<<(std::ostream& out, const DistributedStrategy& strategy);

}  // namespace refleet
