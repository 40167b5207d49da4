// Tells whether two captures of a step found the same program.
#pragma once

#include <cstdint>
#include <string>

#include "ir/program.h"

namespace refleet::detail {

struct Comparison {
  enum class Verdict : std::uint8_t {
    kSame,
    /// The programs agree up to a guard, which showed another value.
    kOtherOutcome,
    /// The programs differ with no guard to explain it.
    kDifferent,
  };

  Verdict verdict = Verdict::kSame;
  /// The first difference, for an error message.
  std::string difference;
};

/// Whether the ops have the same operator, operands, literals and mode.
bool same_call(const Op& left, const Op& right);

/// Compares ops, constants, and the identity of captured tensors and generators.
Comparison compare(const Program& earlier, const Program& later);

}  // namespace refleet::detail
