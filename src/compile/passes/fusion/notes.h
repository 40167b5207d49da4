#pragma once

#include <set>
#include <string>

namespace refleet::detail {

/// What fusion had to leave to ATen, for the report.
struct FusionNotes {
  /// Why kernels could not be built, or were not trusted.
  std::set<std::string> failures;
  /// Ops for which we have no formula with the bits of this device's kernel.
  std::set<std::string> inexact_ops;
};

}  // namespace refleet::detail
