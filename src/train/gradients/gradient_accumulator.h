// The gradients of the micro-batches between two updates: weighed, summed, and reduced over ranks.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "interop/tensor/used_streams.h"
#include "train/gradients/buckets.h"
#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

enum class Sharing : std::uint8_t {
  /// Other ranks play no part.
  kAlone,
  /// Ranks agree on the divisor and on which weights were used. The mean of their results, which
  /// is left to the update, is what kReduced gives.
  kWeighed,
  kReduced,
};

struct AccumulatorSettings {
  BucketSizes bucket_sizes;
  bool merges = false;
  bool averages_micro_batches = true;
  bool averages_ranks = true;
  bool sends_half = false;
};

struct MicroBatch {
  double weight = 1;
  /// It is the window's last.
  bool closes = true;
  Sharing sharing = Sharing::kAlone;
  /// The factor that its gradients carry.
  double loss_scale = 1;
  /// What `.grad` holds already is an earlier window's result, and no gradient of this rank's own.
  bool follows_result = false;
  /// A small whole number that follows from the learning rates.
  double rates_mark = 0;
};

/// A micro-batch is prepare(), open(), any of add(), take() and reduce_through(), and then finish()
/// or abandon().
class GradientAccumulator {
 public:
  GradientAccumulator(const Weights& weights, Reducer& reducer,
                      const AccumulatorSettings& settings);

  [[nodiscard]] const Buckets& buckets() const { return buckets_; }
  [[nodiscard]] bool is_open() const { return is_open_; }

  /// Allocates, but changes nothing that could be seen.
  void prepare(const MicroBatch& batch);
  /// Calls on the other ranks, and takes what `.grad` holds already. Later calls do nothing.
  void open();
  void add(int weight, const at::Tensor& gradient);
  /// Moves the weight's `.grad` into its sum.
  void take(int weight);
  /// Starts reducing this bucket and those before it, if this micro-batch reduces.
  void reduce_through(int bucket);
  /// Takes every `.grad`. If the window closes, its results are then in `.grad`, unscaled, and none
  /// is there for a weight that no rank used.
  void finish();
  /// After a failure, also of finish(). Returns whether the window had to be dropped. Ranks that
  /// wait for this one throw from their finish().
  bool abandon() noexcept;
  /// Between micro-batches.
  void list_state(StateFields& fields);

 private:
  enum class State : std::uint8_t { kEmpty, kSummed, kDivided };
  enum Flag : std::uint8_t { kUsed = 1, kLate = 2, kFailed = 4 };

  void agree();
  void add_times(int weight, const at::Tensor& gradient, double factor);
  void divide(int weight);
  void start_reducing(int bucket);
  std::vector<std::uint8_t> settle(bool failed);
  void reduce_late(const std::vector<std::uint8_t>& flags);
  void publish(const std::vector<std::uint8_t>& flags);
  void clear();

  const Weights& weights_;
  Reducer& reducer_;
  AccumulatorSettings settings_;
  Buckets buckets_;
  /// By bucket: its float16 copy, where one is sent.
  std::vector<at::Tensor> halves_;
  std::vector<State> states_;
  /// By weight: a gradient that came after its bucket had left.
  std::vector<at::Tensor> late_;
  double total_weight_ = 0;

  MicroBatch batch_;
  /// A closing micro-batch's, until agree().
  Reducer::Meeting meeting_;
  bool is_open_ = false;
  /// The sums hold part of this micro-batch.
  bool is_spoilt_ = false;
  bool others_wait_ = false;
  /// What a closing window's sums are multiplied by.
  double share_ = 1;
  int started_ = 0;
  std::vector<Wait> waits_;
  /// Autograd hands each gradient over on the stream that forward used its weight on.
  UsedStreams writers_;
};

}  // namespace refleet::detail
