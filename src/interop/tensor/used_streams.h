// Orders our own work on a device among streams that the user's code has chosen.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace refleet::detail {

/// The streams seen so far. Only they wait, never the host; with one stream, nothing does.
class UsedStreams {
 public:
  void add_current(c10::Device device) {
    if (!device.is_cpu() && !device.is_meta() &&
        std::ranges::count(streams_, current(device)) == 0) {
      streams_.push_back(current(device));
    }
  }

  [[nodiscard]] std::optional<c10::Stream> first() const {
    return streams_.empty() ? std::nullopt : std::optional(streams_.front());
  }
  [[nodiscard]] bool has_several() const { return streams_.size() > 1; }

  /// Adds the current stream, and makes it wait for all that the others have queued.
  void join(c10::Device device) {
    add_current(device);
    for (std::size_t index = 0; has_several() && index < streams_.size(); ++index) {
      make_wait(current(device), streams_[index]);
    }
  }

  /// Adds the current stream, and makes the others wait for all that it has queued.
  void lead(c10::Device device) {
    add_current(device);
    for (std::size_t index = 0; has_several() && index < streams_.size(); ++index) {
      make_wait(streams_[index], current(device));
    }
  }

 private:
  static c10::Stream current(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  static void make_wait(const c10::Stream& waiting, const c10::Stream& awaited) {
    if (waiting != awaited) {
      c10::Event queued(awaited.device_type());
      queued.record(awaited);
      queued.block(waiting);
    }
  }

  std::vector<c10::Stream> streams_;
};

}  // namespace refleet::detail
