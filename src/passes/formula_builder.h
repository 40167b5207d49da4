// Writes ATen's elementwise ops as one call of the fused kernel.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/formula.h"
#include "program/program.h"

namespace refleet::detail {

/// Whether a formula can hold the op; with `exact`, also to the same bits.
bool is_fusable(const Program& program, const Op& op, bool exact);

class FormulaBuilder {
 public:
  /// `root` is the last op, and gives the result.
  FormulaBuilder(const Program& program, const Op& root) : program_(program), root_(root) {}

  /// In the program's order, the root too. Later ops read an earlier one's result as it lies.
  void add(const Op& op);
  [[nodiscard]] bool reads_masks() const { return !masks_.empty(); }
  [[nodiscard]] Op finish() const;

 private:
  enum class Bank : std::uint8_t { kInput, kMask, kConstant, kTerm };
  struct Slot {
    Bank bank = Bank::kTerm;
    std::int64_t index = 0;
  };

  Slot argument(const Op& op, int position);
  Slot tensor(const TensorRef& ref);
  Slot constant(double number);
  Slot term(Term kind, Slot first, std::optional<Slot> second = {}, std::optional<Slot> third = {});
  Slot terms_of(const Op& op);

  const Program& program_;
  const Op& root_;
  std::vector<TensorRef> inputs_;
  std::vector<TensorRef> masks_;
  std::vector<std::int64_t> mask_firsts_;
  std::vector<double> constants_;
  std::vector<std::pair<Term, std::array<Slot, 3>>> terms_;
  std::unordered_map<ValueId, Slot> results_;
};

}  // namespace refleet::detail
