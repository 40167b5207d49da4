// DistributedStrategy and its settings. The names and defaults are those of Paddle's Fleet.
#pragma once

#include <c10/core/ScalarType.h>
#include <refleet/budget.h>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace refleet {

/// float16 or bfloat16, by name or as a ScalarType. Anything else throws std::invalid_argument.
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

/// Settings of `amp`. The loss scale keeps small float16 gradients from becoming zero.
struct AmpConfigs {
  /// The first loss scale.
  double init_loss_scaling = 32768;
  /// The scale grows after this many updates in a row with finite gradients.
  int incr_every_n_steps = 1000;
  /// The scale shrinks after this many updates in a row that overflow.
  int decr_every_n_nan_or_inf = 2;
  /// The factor by which the scale grows.
  double incr_ratio = 2;
  /// The factor by which the scale shrinks.
  double decr_ratio = 0.8;
  /// False keeps the scale at its first value.
  bool use_dynamic_loss_scaling = true;
  /// Ops that run in half precision, whatever autocast would do.
  std::vector<std::string> custom_white_list{};
  /// Ops that run in float32, whatever autocast would do.
  std::vector<std::string> custom_black_list{};
  /// Casts the weights to `dtype`. The optimizer then updates float32 master copies.
  bool use_pure_fp16 = false;
  /// Like `use_pure_fp16`, but in bfloat16 whatever `dtype` is.
  bool use_pure_bf16 = false;
  /// The half-precision type. The loss is scaled only for float16.
  HalfType dtype{};
};

/// Names ops whose results are saved, although their segment is recomputed. It matches a chain of
/// `pre_ops`, `main_ops` and `suf_ops` in which each op reads the one before.
struct RefinedOpsPattern {
  /// The ops whose results are saved.
  std::vector<std::string> main_ops{};
  /// The most matches in each segment. Negative means all.
  int num = 0;
  /// The ops that must come just before `main_ops`.
  std::vector<std::string> pre_ops{};
  /// The ops that must come just after `main_ops`.
  std::vector<std::string> suf_ops{};
};

/// Settings of `recompute`.
struct RecomputeConfigs {
  /// Names of NameScopes (in Python, modules) whose outputs are kept. In a compiled step, the ops
  /// from the end of one checkpoint to the end of the next form a segment, which is recomputed.
  std::vector<std::string> checkpoints{};
  /// Positions of segments, from 0, that are not recomputed.
  std::vector<int> no_recompute_segments{};
  /// Ops inside segments that are not recomputed. Only for compiled steps.
  std::vector<RefinedOpsPattern> refined_ops_patterns{};
  /// Offloads the inputs of recomputed code until backward, or under a compiled step's budget
  /// whatever makes the step fastest.
  bool enable_offload = false;
  /// The most memory that a step may add to what exists between steps, as in CompileOptions.
  Budget memory_budget{};
  /// False lets rounding differ, as in CompileOptions. Only for compiled steps.
  bool exact = true;
  /// The most memory that the whole job may hold on its device, as in CompileOptions.
  Budget memory_limit{};
  /// The most host memory that may take the device's place, as in CompileOptions.
  Budget host_memory_limit{};
};

/// Settings of `gradient_merge`.
struct GradientMergeConfigs {
  /// The number of micro-batches in one update.
  int k_steps = 1;
  /// True averages the micro-batches' gradients, and false sums them.
  bool avg = true;
};

/// How the ranks' gradients are combined.
struct GradientScaleConfigs {
  /// "avg" or "sum". "customized" also means "sum".
  std::string scale_strategy = "avg";
};

/// Settings of `lars`.
struct LarsConfigs {
  /// The trust coefficient, which multiplies each weight's layer-wise rate.
  double lars_coeff = 0.001;
  /// The weight decay. The wrapped optimizer's own must be 0.
  double lars_weight_decay = 0.0005;
  /// Added to the denominator of the layer-wise rate.
  double epsilon = 0;
  /// Parts of the names of parameters that get no decay: "bias", or as in Paddle ".b".
  std::vector<std::string> exclude_from_weight_decay{};
};

/// Settings of `lamb`.
struct LambConfigs {
  /// The weight decay. The wrapped optimizer's own must be 0.
  double lamb_weight_decay = 0.01;
  /// Parts of the names of parameters that get no decay: "bias", or as in Paddle ".b".
  std::vector<std::string> exclude_from_weight_decay{};
};

/// Settings of `dgc`.
struct DgcConfigs {
  /// The first update that is compressed, counted from 0.
  int rampup_begin_step = 0;
  /// The entries of `sparsity` apply in turn over this many updates, and the last one stays.
  int rampup_step = 1;
  /// The shares of gradient elements that are not sent. Empty means {0.999}.
  std::vector<double> sparsity{};
};

/// Settings of `localsgd`.
struct LocalSgdConfigs {
  /// The number of updates between averages of the weights.
  int k_steps = 1;
  /// Weights are averaged after every update up to this one, counted from 1.
  int begin_step = 1;
};

/// Settings of `adaptive_localsgd`.
struct AdaptiveLocalSgdConfigs {
  /// The first number of updates between averages.
  int init_k_steps = 1;
  /// As in LocalSgdConfigs.
  int begin_step = 1;
};

/// Settings of `sharding`.
struct ShardingConfigs {
  /// How many ranks share one copy of the optimizer's state. It must divide the number of ranks.
  int sharding_degree = 8;
  /// What is sharded: 1 is the optimizer's state, and 2 also the gradients. 3 is also the weights,
  /// by FSDP2, and so works only in Python.
  int stage = 1;
  /// Keeps the optimizer's state and the float32 masters on the host, in stages 1 and 2.
  bool optimize_offload = false;
};

/// The degrees of parallelism, as Fleet's eager scripts give them. They need no switch.
struct HybridConfigs {
  /// Above 1, it turns `sharding` on with this degree.
  int sharding_degree = 1;
};

/// Chooses the training techniques to use. Each has a switch, and most have settings (`*_configs`)
/// that count only while the switch is on.
struct DistributedStrategy {
  /// Automatic mixed precision.
  bool amp = false;
  AmpConfigs amp_configs{};
  /// Recomputes activations in backward, to save memory.
  bool recompute = false;
  RecomputeConfigs recompute_configs{};
  /// Gradient accumulation: several micro-batches make one update.
  bool gradient_merge = false;
  GradientMergeConfigs gradient_merge_configs{};
  /// Updates with LARS, using the rate and momentum of the wrapped SGD.
  bool lars = false;
  LarsConfigs lars_configs{};
  /// Updates with LAMB, using the rate, betas and epsilon of the wrapped Adam or AdamW.
  bool lamb = false;
  LambConfigs lamb_configs{};
  /// Deep Gradient Compression: ranks send only their largest gradient elements. Needs SGD.
  bool dgc = false;
  DgcConfigs dgc_configs{};
  /// Local SGD: ranks update by themselves, and average their weights at intervals.
  bool localsgd = false;
  LocalSgdConfigs localsgd_configs{};
  /// Local SGD with an interval that follows the loss and the learning rate.
  bool adaptive_localsgd = false;
  AdaptiveLocalSgdConfigs adaptive_localsgd_configs{};
  /// Sends float32 gradients between ranks as float16.
  bool fp16_allreduce = false;

  /// Turns off a compiled step's passes. Its ops then run as they were captured, changed only by
  /// the marked recomputation, the budget and the communication between ranks.
  bool without_graph_optimization = false;
  /// Groups gradients into buckets for all-reduce. False reduces each gradient by itself.
  bool fuse_all_reduce_ops = true;
  /// The size of a bucket.
  int fuse_grad_size_in_MB = 32;  // NOLINT(readability-identifier-naming)
  /// The size of the last bucket of backward, whose all-reduce cannot overlap with computation.
  double last_comm_group_size_MB = 1;  // NOLINT(readability-identifier-naming)
  /// Whether the ranks' gradients are averaged or summed.
  GradientScaleConfigs gradient_scale_configs{};

  /// Each rank keeps the optimizer's state for only a part of the weights, and updates those.
  bool sharding = false;
  ShardingConfigs sharding_configs{};
  HybridConfigs hybrid_configs{};

  /// Writes the settings that differ from their defaults, in Fleet's text format.
  void save_to_prototxt(const std::filesystem::path& path) const;
  /// Applies the settings in the file. On an error, throws std::invalid_argument and applies none.
  void load_from_prototxt(const std::filesystem::path& path);
};

/// Prints the strategy as a table.
std::ostream& operator<<(std::ostream& out, const DistributedStrategy& strategy);

}  // namespace refleet
