// Remembers what ops have cost, so that the same ops at other sizes need not be run to find out.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

struct Measurement {
  /// A hash of the whole call, with its sizes and its literals.
  std::uint64_t call = 0;
  /// Of all operands and results.
  std::vector<std::int64_t> sizes;
  /// estimated_seconds(), in proportion to which the time is scaled.
  double work = 0;
  double seconds = 0;
  std::int64_t temporary_bytes = 0;
  /// Another process took it, perhaps with other libraries, so its temporaries bound nothing.
  bool is_foreign = false;
};

struct RecalledCost {
  /// Nothing if no call of this kind has been measured.
  std::optional<double> seconds;
  /// An upper bound, or nothing if only running the op would give one.
  std::optional<std::int64_t> temporary_bytes;
};

/// Ops must have their results. `device` is their program's.
struct Measurements {
  void add(const Op& op, const OpCost& cost, c10::Device device);
  [[nodiscard]] RecalledCost recall(const Op& op, c10::Device device) const;

  /// A kind is a hash of all of a call but its sizes: the op, dtypes, layouts and flags.
  std::map<std::uint64_t, std::vector<Measurement>> by_kind;
};

}  // namespace refleet::detail
