// Keeps an accumulation cycle's sums whole on every rank, and all-reduces them bucket by bucket
// during the cycle's last backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "interop/tensor/used_streams.h"
#include "train/gradients/accumulator.h"
#include "train/gradients/buckets.h"
#include "train/gradients/reducer.h"
#include "train/gradients/sparse_rows.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

class GradientAccumulator final : public Accumulator {
 public:
  GradientAccumulator(const Weights& weights, Reducer& reducer,
                      const AccumulatorSettings& settings);

  [[nodiscard]] bool is_open() const override { return is_open_; }
  [[nodiscard]] int bucket_count() const override {
    return static_cast<int>(buckets_.all().size());
  }
  [[nodiscard]] int bucket_of(int weight) const override { return buckets_.bucket_of(weight); }
  [[nodiscard]] std::string describe(int bucket) const override;
  [[nodiscard]] Footprint footprint(int weight) const override;

  void allocate() override;
  void free() override;
  void set_on_host(int weight, bool is_on_host) override {
    buckets_.set_on_host(buckets_.bucket_of(weight), is_on_host);
  }
  [[nodiscard]] c10::Storage storage_of(int weight) const override {
    return buckets_.sum_of(weight).storage();
  }
  /// Also starts the handshake, if this micro-batch is the last.
  void open() override;
  void add(int weight, const at::Tensor& gradient) override;
  void reduce_through(int bucket) override;
  void finish() override;
  bool abandon() noexcept override;
  void list_state(StateFields& fields, bool is_mid_cycle) override;

 private:
  enum class State : std::uint8_t { kEmpty, kSummed, kScaled };

  void finish_handshake();
  void add_times(int weight, const at::Tensor& gradient, double factor);
  void apply_multiplier(int weight);
  void start_reducing(int bucket);
  std::vector<std::uint8_t> finish_reduction(bool failed);
  void reduce_late(const std::vector<std::uint8_t>& flags);
  void write_gradients(const std::vector<std::uint8_t>& flags);
  void clear();

  Reducer& reducer_;
  AccumulatorSettings settings_;
  Buckets buckets_;
  /// By bucket: its float16 copy, where one is sent.
  std::vector<at::Tensor> halves_;
  std::vector<State> states_;
  /// By weight: a gradient that arrived after its bucket's all-reduce had started.
  std::vector<at::Tensor> late_;
  std::optional<SparseRows> sparse_rows_;
  double total_weight_ = 0;

  /// The open micro-batch's, unless no rank has any weight in the cycle.
  GradientSync sync_ = GradientSync::kLocal;
  /// Set from the last micro-batch's open() until finish_handshake().
  Reducer::PendingHandshake handshake_;
  bool is_open_ = false;
  /// Whether the buckets are ready for the current cycle.
  bool is_allocated_ = false;
  /// Whether the sums hold part of the open micro-batch, so that a failure must discard them.
  bool has_partial_sums_ = false;
  bool peers_wait_ = false;
  /// What the finished sums are multiplied by, to make them the mean that the strategy asks for.
  double multiplier_ = 1;
  int started_buckets_ = 0;
  std::vector<Wait> waits_;
  /// The streams that wrote to the buckets. Autograd delivers each gradient on the stream that
  /// forward used its weight on.
  UsedStreams writers_;
};

}  // namespace refleet::detail
