// The plan cache on disk: a file for each PlanHistory, so that a job's next start needs no timing
// and no search. Nothing here throws or warns. A file that cannot be used counts as missing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "compile/schedule/plan_history.h"

namespace refleet::detail {

/// `key` must cover all that the history depends on, except the libraries and the machine.
std::optional<PlanHistory> load_plan_history(std::uint64_t key, c10::Device device);
/// Also removes the least recently used files, if the folder has grown too large.
void store_plan_history(const PlanHistory& history, std::uint64_t key, c10::Device device);

/// The file's format. `name` is the hash that the file is named after.
std::string encode_plan_history(const PlanHistory& history, std::uint64_t name);
/// Nothing if the bytes are damaged, have another name or are of another version of the format.
std::optional<PlanHistory> decode_plan_history(std::string_view bytes, std::uint64_t name);

}  // namespace refleet::detail
