// Sums the weighted gradients of an accumulation cycle (the micro-batches between two updates) over
// the micro-batches and the ranks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "train/gradients/buckets.h"
#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

/// How a cycle's gradients are combined across ranks.
enum class GradientSync : std::uint8_t {
  /// Not at all: there is one rank, or LocalSGD is on.
  kLocal,
  /// Ranks only agree on the divisor and on which weights were used. The update (DGC) must take the
  /// mean of their results, which equals what kAllReduce gives.
  kDeferred,
  kAllReduce,
};

struct AccumulatorSettings {
  BucketSizes bucket_sizes;
  bool merges = false;
  bool averages_micro_batches = true;
  bool averages_ranks = true;
  bool sends_half = false;
  /// Whether the optimizer needs sparse gradients. They become dense otherwise.
  bool keeps_sparse = false;
};

struct MicroBatch {
  double weight = 1;
  /// Whether this micro-batch ends its cycle.
  bool is_last = true;
  GradientSync sync = GradientSync::kLocal;
  /// The factor that the loss, and so each gradient, was multiplied by.
  double loss_scale = 1;
  /// Whether `.grad` still holds an earlier cycle's reduced result, rather than local gradients.
  bool follows_result = false;
  /// A hash of the learning rates, with which ranks check that theirs are equal.
  double lr_hash = 0;
  /// Whether this is flush()'s empty micro-batch.
  bool flushes = false;
  /// Whether a GradScaler has unscaled any of this cycle's gradients.
  bool has_grad_scaler = false;
};

/// What a rank has learnt of the others in a cycle. Both are false if it sends no gradients.
struct CycleNews {
  /// Whether any rank ended the cycle with a batch of its own, and not by flush().
  bool any_has_batches = false;
  /// Whether the user scales the loss, or something else makes gradients that are not finite
  /// routine.
  bool any_has_grad_scaler = false;
};

/// For each micro-batch, call prepare(), open(), any of add(), take() and reduce_through(), and
/// then finish() or abandon().
class Accumulator {
 public:
  /// What is kept for one weight.
  struct Footprint {
    std::int64_t bytes = 0;
    bool is_allocated = false;
    bool is_on_host = false;
  };

  explicit Accumulator(const Weights& weights) : weights_(weights) {}
  Accumulator(const Accumulator&) = delete;
  Accumulator& operator=(const Accumulator&) = delete;
  virtual ~Accumulator() = default;

  [[nodiscard]] virtual bool is_open() const = 0;
  /// Whether every micro-batch is reduced, and a rank keeps only its shard of the sums. A gradient
  /// that comes before its bucket's turn is then held whole.
  [[nodiscard]] virtual bool is_sharded() const { return false; }
  /// From the latest finished cycle.
  [[nodiscard]] const CycleNews& news() const { return news_; }
  /// Buckets are numbered in the order of their reduction. With none, it takes no gradients.
  [[nodiscard]] virtual int bucket_count() const = 0;
  [[nodiscard]] virtual int bucket_of(int weight) const = 0;
  /// The bucket's reduction, as a line of a program.
  [[nodiscard]] virtual std::string describe(int bucket) const = 0;
  [[nodiscard]] virtual Footprint footprint(int weight) const = 0;

  /// A failure after these two needs no abandon(). open() allocates at the latest.
  void prepare(const MicroBatch& batch) { batch_ = batch; }
  virtual void allocate() = 0;
  /// These three serve a memory limit on a single rank. Call free() only between cycles.
  virtual void free() {}
  virtual void set_on_host(int /*weight*/, bool /*is_on_host*/) {}
  [[nodiscard]] virtual c10::Storage storage_of(int /*weight*/) const { return {}; }

  /// Tells it the parameters that the user's own backward may reach.
  virtual void watch(const std::vector<ParameterGroup>& /*groups*/) {}
  /// Completes the reduction of such a backward, if one is under way.
  virtual void end_plain_backward() {}
  /// Reduces what such a backward has left in `.grad`, if the next would be.
  virtual void reduce_plain_gradients() {}
  /// Moves any existing `.grad` into the sums. Does nothing if the micro-batch is open already.
  virtual void open() = 0;
  /// What backward must start from. Call after open().
  [[nodiscard]] virtual at::Tensor weighted(const at::Tensor& loss) const { return loss; }
  virtual void add(int weight, const at::Tensor& gradient) = 0;
  /// Moves the weight's `.grad` into its sum.
  void take(int weight);
  /// Starts reducing this bucket and those before it, if this micro-batch reduces.
  virtual void reduce_through(int bucket) = 0;
  /// Takes every `.grad`. After the last micro-batch, `.grad` holds the unscaled results, and is
  /// undefined for a weight that no rank used.
  virtual void finish() = 0;
  /// Cleans up after a failure, also one in finish(). Returns whether the cycle's sums had to be
  /// discarded. Ranks that are waiting for this one throw from their finish().
  virtual bool abandon() noexcept = 0;
  /// Call only between micro-batches.
  virtual void list_state(StateFields& fields, bool is_mid_cycle) = 0;

 protected:
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] const MicroBatch& batch() const { return batch_; }
  void set_news(const CycleNews& news) { news_ = news; }

 private:
  const Weights& weights_;
  MicroBatch batch_;
  CycleNews news_;
};

/// What a rank tells the others at the end of a reduction: the first two of each weight, and the
/// others in one last entry.
enum GradientFlag : std::uint8_t { kUsed = 1, kLate = 2, kFailed = 4, kGradScaler = 8 };

/// Returns each flag that any rank has set. Throws if that includes kFailed.
std::vector<std::uint8_t> unite_flags(Reducer& reducer, std::vector<std::uint8_t> flags);
/// Takes the sums of the ranks' MicroBatch::lr_hash and of its square.
void require_same_rates(const Reducer& reducer, double hashes, double squared_hashes);
/// What makes sums of this total weight the mean that the strategy asks for.
double divisor_for(const AccumulatorSettings& settings, double total_weight, int ranks);

void scale(const at::Tensor& tensor, double factor);
/// Allocates nothing.
void assign_times(at::Tensor& target, const at::Tensor& gradient, double factor);

}  // namespace refleet::detail
