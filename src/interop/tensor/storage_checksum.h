// A checksum of a storage's bytes on any device, which sets off no data access hook.
#pragma once

#include <c10/core/StorageImpl.h>

#include <compare>
#include <cstddef>
#include <cstdint>

namespace refleet::detail {

struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  auto operator<=>(const ByteRange&) const = default;
};

/// Calls no hook, and also works under forbid_data_access().
inline const char* block_address(c10::StorageImpl& storage) {
  return static_cast<const char*>(storage._mutable_data_ptr_no_checks().get());
}

/// Waits for the device. There the result also depends on `range.begin` modulo 8.
std::size_t checksum_of(c10::StorageImpl& storage, ByteRange range);

}  // namespace refleet::detail
