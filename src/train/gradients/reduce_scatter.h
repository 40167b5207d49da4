// Reduces the gradients of one backward to their owners, for sharding's stage 2. The weights take
// turns, in an order that all ranks know. Their gradients pass through two buffers, of which one is
// filled while the other is sent, and are freed at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "interop/tensor/used_streams.h"
#include "train/gradients/accumulator.h"
#include "train/gradients/reducer.h"
#include "train/gradients/sharded_gradient.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

/// For each backward, call open(), any of add() and send_through(), and then finish().
class ReduceScatter {
 public:
  /// `model_order` lists indices of weights as the model does, and may lack some or have others.
  ReduceScatter(const Weights& weights, Reducer& reducer, const AccumulatorSettings& settings,
                std::shared_ptr<const ShardRanks> ranks, const std::vector<int>& model_order);

  [[nodiscard]] bool is_open() const { return is_open_; }
  [[nodiscard]] const ShardRanks& ranks() const { return *ranks_; }
  [[nodiscard]] int turn_of(int weight) const { return turns_[weight]; }
  [[nodiscard]] int weight_at(int turn) const { return order_[turn]; }
  /// The first weight's includes the buffers.
  [[nodiscard]] Accumulator::Footprint footprint(int weight) const;

  void allocate();
  /// Memory for this rank's part of the weight's gradient, which nothing else refers to.
  [[nodiscard]] at::Tensor unused_part(int weight);
  /// The same shape and dtype, in new memory.
  [[nodiscard]] at::Tensor new_part(int weight) const;
  [[nodiscard]] at::Tensor sharded(int weight, at::Tensor part) const;

  /// `sums` has, by weight, a sharded gradient to add to, or none. Gradients count `factor` times.
  void open(const std::vector<at::Tensor>& sums, double factor);
  /// The gradient is held until its turn.
  void add(int weight, const at::Tensor& gradient);
  /// A weight that has no gradient by its turn is sent as zeros.
  void send_through(int turn);
  /// Returns the sums, with none for a weight that no rank has used. If any rank has `failed`, all
  /// throw.
  std::vector<at::Tensor> finish(bool failed);
  /// In place of finish(), if nothing has been sent.
  void close();

 private:
  /// A run of one shard's elements of one weight, and where it lies in that part and in the buffer.
  struct Piece {
    int weight = 0;
    int shard = 0;
    std::int64_t in_part = 0;
    std::int64_t in_buffer = 0;
    std::int64_t count = 0;
  };

  struct Message {
    at::Tensor bytes;
    /// The same memory, in the dtype that is being sent.
    at::Tensor flat;
    std::vector<Piece> pieces;
    std::vector<Wait> waits;
  };

  [[nodiscard]] c10::ScalarType sum_dtype(int weight) const;
  void send(int weight);
  /// The message to fill, with room for at least one element.
  Message& message_for(c10::ScalarType dtype);
  /// Starts the message that is being filled, and then empties the other.
  void switch_messages();
  void drain();

  const Weights& weights_;
  Reducer& reducer_;
  AccumulatorSettings settings_;
  std::shared_ptr<const ShardRanks> ranks_;
  std::vector<int> order_;
  std::vector<int> turns_;
  std::int64_t message_bytes_ = 0;
  std::array<Message, 2> messages_;
  /// By weight. The memory is kept from one update to the next.
  std::vector<at::Tensor> parts_;

  bool is_open_ = false;
  double factor_ = 1;
  int next_turn_ = 0;
  /// These are by weight. `targets_` are the parts that results go to, and `adds_` says that one
  /// has a sum already.
  std::vector<at::Tensor> held_;
  std::vector<at::Tensor> targets_;
  std::vector<bool> adds_;
  std::vector<std::uint8_t> flags_;
  UsedStreams streams_;
};

}  // namespace refleet::detail
