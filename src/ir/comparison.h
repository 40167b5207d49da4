// Tells whether two captures of a step found the same program.
#pragma once

#include <cstdint>
#include <string>

#include "ir/program.h"

namespace refleet::detail {

struct Comparison {
  enum class Verdict : std::uint8_t {
    kSame,
    /// They agree up to a guard, and took different paths from there.
    kOtherOutcome,
    /// They differ with no guard to explain it.
    kDifferent,
  };

  Verdict verdict = Verdict::kSame;
  /// The first difference, for people.
  std::string difference;
};

/// Whether the ops have the same operator, operands, literals and mode.
bool same_call(const Op& left, const Op& right);

/// Compares ops, constants, and the identity of captured tensors and generators.
Comparison compare(const Program& earlier, const Program& later);

}  // namespace refleet::detail
