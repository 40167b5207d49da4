// Sums an accumulation cycle's gradients where no rank keeps them whole. Every backward is reduced
// at once, by a ReduceScatter under sharding's stage 2, and by FSDP2 itself under stage 3.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "train/gradients/accumulator.h"
#include "train/gradients/plain_backward_hooks.h"
#include "train/gradients/reduce_scatter.h"

namespace refleet::detail {

class ShardedAccumulator final : public Accumulator {
 public:
  /// What it needs of its optimizer.
  struct Host {
    /// Null under FSDP2.
    std::shared_ptr<const ShardRanks> ranks;
    /// As for ReduceScatter.
    std::vector<int> model_order{};
    /// Must call end_plain_backward().
    std::function<void()> after_plain_backward;
    std::function<void(const std::string&)> warn;
  };

  ShardedAccumulator(const Weights& weights, Reducer& reducer, const AccumulatorSettings& settings,
                     const Host& host);

  [[nodiscard]] bool is_open() const override { return is_open_; }
  [[nodiscard]] bool is_sharded() const override { return true; }
  [[nodiscard]] int bucket_count() const override {
    return scatter_ ? static_cast<int>(sums_.size()) : 0;
  }
  [[nodiscard]] int bucket_of(int weight) const override;
  [[nodiscard]] std::string describe(int bucket) const override;
  [[nodiscard]] Footprint footprint(int weight) const override;

  void allocate() override;
  void watch(const std::vector<ParameterGroup>& groups) override;
  void end_plain_backward() override;
  void reduce_plain_gradients() override;
  void open() override { open(/*has_backward=*/true); }
  [[nodiscard]] at::Tensor weighted(const at::Tensor& loss) const override;
  void add(int weight, const at::Tensor& gradient) override;
  void reduce_through(int bucket) override;
  void finish() override;
  bool abandon() noexcept override;
  void list_state(StateFields& fields, bool is_mid_cycle) override;

 private:
  /// What each rank says of itself in a handshake.
  enum News : std::uint16_t {
    // What it is about to do.
    kPlainBackward = 1,
    kMicroBatch = 2,
    // Of that micro-batch.
    kBackward = 4,
    kGoesOn = 8,
    kEndsCycle = 16,
    kMayOverflow = 32,
    // Of its `.grad`.
    kHasReduced = 64,
    kLacksReduced = 128,
    kChanged = 256,
  };

  [[nodiscard]] bool is_reduced(const at::Tensor& gradient) const;
  /// What a plain backward's local gradients have been multiplied by.
  [[nodiscard]] double plain_factor() const;
  [[nodiscard]] unsigned news_of_gradients() const;
  Reducer::Numbers handshake(const Reducer::Numbers& numbers, unsigned news);
  /// Moves each `.grad` that is reduced already into `sums`, after multiplying it.
  void collect(std::vector<at::Tensor>& sums, double factor) const;
  void hand_out(std::vector<at::Tensor> sums) const;
  void start_scatter(const std::vector<at::Tensor>& sums, double factor, double loss_scale);
  std::vector<at::Tensor> finish_scatter();
  void abandon_scatter() noexcept;
  void drop_gradients() const { hand_out(std::vector<at::Tensor>(sums_.size())); }
  void begin_plain_backward(bool sends_now);
  void open_plain_scatter();
  void open(bool has_backward);
  void close();
  void clear();

  Reducer& reducer_;
  AccumulatorSettings settings_;
  std::function<void(const std::string&)> warn_;
  std::optional<ReduceScatter> scatter_;
  std::optional<PlainBackwardHooks> plain_hooks_;

  /// By weight: a sharded gradient, or FSDP2's.
  std::vector<at::Tensor> sums_;
  /// Of all ranks' micro-batches so far.
  double total_weight_ = 0;
  /// The sums have been divided by this, which is what the cycle's first micro-batch alone would be
  /// divided by. It keeps them in range, and a cycle of one needs no other division.
  double unit_ = 0;
  bool is_open_ = false;
  /// The ranks' news from the latest handshake.
  unsigned news_of_all_ = 0;
  bool may_overflow_ = false;
  /// The plain backward passes since the latest micro-batch.
  struct {
    int count = 0;
    /// Whether a rank has only taken part in another's, and whether any has changed a result.
    bool is_uneven = false;
    bool is_changed = false;
    /// The running one's news, while its handshake waits for the end of backward.
    std::optional<unsigned> unsent_news;
  } plain_;
};

}  // namespace refleet::detail
