// Storages that have a size but no memory. Views of them work; nothing may read them.
#pragma once

#include <c10/core/Storage.h>

#include <cstdint>

namespace refleet::detail {

c10::Storage make_fake_storage(c10::Device device, std::int64_t bytes);

/// These two also work under forbid_data_access(). The first fills a fake storage with zeros, and
/// returns whether it was fake.
bool materialize_fake_storage(c10::StorageImpl& storage);
void turn_into_fake_storage(c10::StorageImpl& storage);

}  // namespace refleet::detail
