#include "recompute/rewound_buffers.h"

#include <algorithm>
#include <optional>

#include "interop/dispatch/op_mode.h"

namespace refleet::detail {

void RewoundBuffers::wait_for_streams() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.join(stream->device());
    if (has_pinned_) {
      stream->synchronize();
    }
  }
}

void RewoundBuffers::signal_streams() {
  if (const std::optional<c10::Stream> stream = streams_.first()) {
    streams_.lead(stream->device());
  }
}

RewoundBuffers::RewoundBuffers(const ReadWriteSet& read_write_set)
    : streams_(read_write_set.streams()) {
  has_pinned_ =
      std::ranges::any_of(read_write_set.externals(), [](const ReadWriteSet::External& external) {
        return external.original && is_pinned(c10::Storage(external.storage.lock()));
      });
  wait_for_streams();
  const KernelScope kernels;
  std::vector<c10::Storage> originals;
  for (const ReadWriteSet::External& external : read_write_set.externals()) {
    c10::Storage storage(external.storage.lock());
    if (external.is_input || !external.original || !storage ||
        storage.nbytes() < external.original.nbytes()) {
      continue;
    }
    originals.push_back(external.original);
    buffers_.push_back({.storage = storage,
                        .contents = clone_storage(storage),
                        .version_counter = external.version_counter,
                        .version = external.version_counter.current_version()});
  }
  // Only now, so that running out of memory above leaves every buffer as it was.
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    copy_into(buffers_[index].storage, originals[index]);
  }
  signal_streams();
}

// NOLINTNEXTLINE(bugprone-exception-escape): waits, and copies between live storages
RewoundBuffers::~RewoundBuffers() {
  wait_for_streams();
  const KernelScope kernels;
  for (SavedBuffer& buffer : buffers_) {
    // The replay may have freed it, by resizing its storage.
    if (buffer.storage.nbytes() >= buffer.contents.nbytes()) {
      copy_into(buffer.storage, buffer.contents);
    }
    buffer.version_counter.set_version(buffer.version);
  }
  signal_streams();
}

}  // namespace refleet::detail
