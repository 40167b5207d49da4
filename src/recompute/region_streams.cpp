#include "recompute/region_streams.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

namespace refleet::detail {
namespace {

void make_wait(const c10::Stream& waiting, const c10::Stream& awaited) {
  if (waiting != awaited) {
    c10::Event queued(awaited.device_type());
    queued.record(awaited);
    queued.block(waiting);
  }
}

}  // namespace

void RegionStreams::add_current(c10::Device device) {
  if (device.is_cpu() || device.is_meta() ||
      (!streams_.empty() && streams_.front().device() != device)) {
    return;
  }
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if (std::ranges::count(streams_, current) == 0) {
    streams_.push_back(current);
  }
}

std::optional<c10::Stream> RegionStreams::first() const {
  return streams_.empty() ? std::nullopt : std::optional(streams_.front());
}

void RegionStreams::gather() const {
  for (const c10::Stream& stream : streams_) {
    make_wait(streams_.front(), stream);
  }
}

void RegionStreams::spread() const {
  for (const c10::Stream& stream : streams_) {
    make_wait(stream, streams_.front());
  }
}

}  // namespace refleet::detail
