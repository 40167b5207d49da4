// What an optimizer's ranks send each other.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "comm/collectives.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

/// Counts bytes, and once a collective has failed refuses to start another.
class Reducer {
 public:
  enum class Purpose : std::uint8_t {
    kSetUp,
    kGradients,
    kUpdate,
    kAverage,
    kSynchronize,
    kSave,
    kLoad
  };
  using Numbers = std::array<double, 4>;
  using Meeting = std::function<Numbers()>;

  Reducer(Group group, c10::Device device);

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] int size() const { return group_.size(); }
  [[nodiscard]] std::int64_t bytes_sent() const { return bytes_sent_; }
  /// Ranks that have not ended equally many windows cannot meet, except to load.
  void count_window() { ++windows_; }

  /// Returns the sums of the ranks' numbers. Every series of collectives starts with one, so ranks
  /// that are out of step all throw here, before they could mix up each other's messages.
  Numbers handshake(Purpose purpose, const Numbers& numbers = {}) {
    return start_meeting(purpose, numbers)();
  }
  /// Call the result before any other collective.
  [[nodiscard]] Meeting start_meeting(Purpose purpose, const Numbers& numbers);
  /// Whether every rank gave one whole number, from the sums of those and of their squares.
  [[nodiscard]] bool were_equal(double sum, double squares) const {
    return sum * sum == squares * size();
  }
  /// Throws std::invalid_argument on every rank, quoting the first line that differs. Its bytes
  /// are not counted.
  void require_same(const std::string& description);

  [[nodiscard]] Wait start_sum(const at::Tensor& flat);
  /// In place, in a few large messages. `in_half` sends float32 as float16 wherever that is finite.
  void sum(const std::vector<at::Tensor>& tensors, bool in_half = false);
  /// Every rank's flat tensor as one row, on the group's device.
  at::Tensor gather(const at::Tensor& flat);
  /// From rank 0. Its bytes are not counted.
  void broadcast(const at::Tensor& tensor) const;
  void list_state(StateFields& fields);

 private:
  Wait watched(const std::function<Wait()>& start, const at::Tensor& sent);
  [[nodiscard]] Numbers sum_headers() const;
  void sum_joined(const std::vector<at::Tensor>& tensors, bool in_half);

  Group group_;
  c10::Device device_;
  /// What meet() sends and gets. A backend frees its tensors when it likes, which no plan foresees.
  at::Tensor header_;
  at::Tensor headers_;
  std::int64_t windows_ = 0;
  std::int64_t bytes_sent_ = 0;
  bool broken_ = false;
};

}  // namespace refleet::detail
