// The streams on which a region's first run queued work, and the waits that a replay needs there.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <optional>

namespace refleet::detail {

/// They are those of the first accelerator that the region uses. With one stream, nothing waits.
class RegionStreams {
 public:
  void add_current(c10::Device device);
  /// The one that the region began on.
  [[nodiscard]] std::optional<c10::Stream> first() const;
  [[nodiscard]] bool has_several() const { return streams_.size() > 1; }

  /// The first waits for the others.
  void gather() const;
  /// The others wait for the first.
  void spread() const;

 private:
  c10::SmallVector<c10::Stream, 2> streams_;
};

}  // namespace refleet::detail
