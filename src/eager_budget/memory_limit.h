// How many bytes a running step may hold at this moment.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

namespace refleet::detail {

class MemoryLimit {
 public:
  static MemoryLimit of_bytes(std::int64_t bytes) { return {bytes, 0, true}; }
  /// Of the plain step's peak. Keeping to that share of the peak so far is never too much.
  static MemoryLimit of_share(double share) { return {0, share, true}; }
  /// It starts far too low, and rises for whatever the step needs or takes too long to remake.
  static MemoryLimit smallest() { return {0, 0.05, false}; }

  [[nodiscard]] std::int64_t limit() const { return std::max({granted_, borrowed_, forced_}); }
  /// Nothing if any peak will do.
  [[nodiscard]] std::optional<std::int64_t> budget() const {
    return is_binding_ ? std::optional(std::max(granted_, borrowed_)) : std::nullopt;
  }
  /// How often, on average, a step's calls may repeat before the limit counts as too low.
  [[nodiscard]] double most_repeats() const { return is_binding_ ? 30 : 2; }

  void note_plain_peak(std::int64_t bytes) {
    granted_ = std::max(granted_, static_cast<std::int64_t>(share_ * static_cast<double>(bytes)));
  }
  [[nodiscard]] bool is_share() const { return share_ > 0; }
  /// For a step that is expected to reach this plain peak.
  void borrow(std::int64_t plain_bytes) {
    borrowed_ = static_cast<std::int64_t>(share_ * static_cast<double>(plain_bytes));
  }
  /// It will not. What it has taken meanwhile is no fault of its own.
  void repay(std::int64_t peak_bytes) {
    granted_ = std::max(granted_, std::min(peak_bytes, borrowed_));
    borrowed_ = 0;
  }
  /// The step goes on past its budget, to learn one that works.
  void force(std::int64_t bytes) { forced_ = std::max(forced_, bytes); }

 private:
  MemoryLimit(std::int64_t bytes, double share, bool is_binding)
      : granted_(bytes), share_(share), is_binding_(is_binding) {}

  std::int64_t granted_;
  double share_;
  bool is_binding_;
  std::int64_t borrowed_ = 0;
  std::int64_t forced_ = 0;
};

}  // namespace refleet::detail
