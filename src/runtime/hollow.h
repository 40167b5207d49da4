// Storages that have a size but no memory. Views of them work; nothing may read them.
#pragma once

#include <c10/core/Storage.h>

#include <cstdint>

namespace refleet::detail {

c10::Storage make_hollow(c10::Device device, std::int64_t bytes);

/// These two work on sealed storages. Filling gives a hollow one zeros, and returns whether it was.
bool fill_hollow(c10::StorageImpl& storage);
void hollow_out(c10::StorageImpl& storage);

}  // namespace refleet::detail
