// The collectives that an optimizer runs. Each series of them opens with a handshake: a small
// all-gather in which ranks say what they are about to do. Ranks that are out of step then all
// throw, rather than hang or mix up their messages.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "comm/collectives.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

/// Counts the bytes sent, and refuses to start a collective once one has failed.
class Reducer {
 public:
  enum class Purpose : std::uint8_t {
    kSetUp,
    kGradients,
    kUpdate,
    kAverage,
    kSynchronize,
    kSave,
    kLoad,
    kUnscale,
    kNorm
  };
  using Numbers = std::array<double, 4>;
  struct Part {
    at::Tensor tensor;
    int root = 0;
  };
  /// The most memory that broadcast_parts() takes, if large parts are contiguous.
  static constexpr std::int64_t kBroadcastBufferBytes = 4 << 20;
  using PendingHandshake = std::function<Numbers()>;

  Reducer(Group group, c10::Device device);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int size() const { return group_.size(); }
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }
  /// Call after each accumulation cycle. Every handshake but kLoad's needs equal counts.
  void count_cycle() { ++cycles_; }

  /// Returns the sums of the ranks' numbers. `flags` has up to 32 bits.
  Numbers handshake(Purpose purpose, const Numbers& numbers = {}, unsigned flags = 0) {
    return start_handshake(purpose, numbers, flags)();
  }
  /// The same without waiting. Call the result before starting any other collective.
  [[nodiscard]] PendingHandshake start_handshake(Purpose purpose, const Numbers& numbers,
                                                 unsigned flags = 0);
  /// The flags that any rank has set in the latest handshake.
  [[nodiscard]] unsigned flags_of_all() const { return flags_of_all_; }
  /// A whole number small enough that sums of its squares are exact, as were_equal() needs.
  static double comparable(std::size_t hash) {
    constexpr std::size_t kModulus = 1'048'573;
    return static_cast<double>(hash % kModulus);
  }
  /// Whether all ranks gave the same whole number, judged by its sum and the sum of its squares.
  [[nodiscard]] bool were_equal(double sum, double squares) const {
    return sum * sum == squares * size();
  }
  /// If the ranks' descriptions differ, throws std::invalid_argument on all of them, quoting the
  /// first line that differs. The bytes are not counted.
  void require_same(const std::string& description);

  [[nodiscard]] Wait start_sum(const at::Tensor& flat);
  [[nodiscard]] Wait start_sum_to(const at::Tensor& flat, int root);
  /// All-reduces in place, in a few large messages. With `in_half`, float32 is sent as float16, and
  /// again as float32 if that overflows.
  void sum(const std::vector<at::Tensor>& tensors, bool in_half = false);
  /// All-gathers a flat tensor into one row for each rank, on the group's device.
  at::Tensor gather(const at::Tensor& flat);
  /// Broadcasts from rank 0. The bytes are not counted.
  void broadcast(const at::Tensor& tensor) const;
  /// Replaces each tensor with that of its root, in a few large messages. A root's parts should be
  /// next to each other.
  void broadcast_parts(const std::vector<Part>& parts);
  void list_state(StateFields& fields);

 private:
  Wait start_checked(const std::function<Wait()>& start, const at::Tensor& sent);
  [[nodiscard]] Numbers sum_headers();
  [[nodiscard]] Wait start_joined_broadcast(std::vector<at::Tensor> tensors, int root);
  void sum_joined(const std::vector<at::Tensor>& tensors, bool in_half);

  Group group_;
  c10::Device device_;
  /// Reused by every handshake, since no memory plan can predict when a device's backend frees
  /// tensors.
  at::Tensor header_;
  at::Tensor headers_;
  std::int64_t cycles_ = 0;
  std::int64_t bytes_sent_ = 0;
  /// Tells this optimizer from others on the same group. Zero until the first require_same().
  double identity_ = 0;
  unsigned flags_of_all_ = 0;
  bool has_failed_ = false;
};

}  // namespace refleet::detail
