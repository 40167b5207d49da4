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

/// Whether the results have the layouts that were recorded for the op.
bool has_recorded_results(const Op& op, const std::vector<c10::IValue>& results);

bool same_bytes(const c10::Storage& left, const c10::Storage& right);

enum class Sameness : std::uint8_t {
  /// The earlier program can run in place of the later one, with the later one's inputs.
  kOps,
  /// It also expects the same of its guards, and has captured the very same tensors.
  kOpsAndData,
};

/// Compares ops, constants and generators. The earlier program may have more outputs at the end.
Comparison compare(const Program& earlier, const Program& later,
                   Sameness sameness = Sameness::kOpsAndData);

}  // namespace refleet::detail
