// Budget: the ways to write a memory limit.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace refleet {

class Budget;

namespace detail {

struct BudgetRule {
  enum class Kind : std::uint8_t { kNone, kBytes, kPercent, kAuto, kSmallest };

  Kind kind = Kind::kNone;
  std::int64_t bytes = 0;
  double percent = 0;
};

BudgetRule parse_budget(std::string_view text);
const BudgetRule& rule_of(const Budget& budget);

}  // namespace detail

/// A Budget is a limit on the tensor memory that a step uses, beyond what exists between steps. It
/// is a number of bytes, a size ("1.5GiB", "800 MB"), "auto" (90% of the device's free memory), a
/// share of the plain (unoptimized) step's peak ("40%"), or "min" (the smallest peak found that
/// about doubles the plain step's time). The last two are worked out for each input shape. The
/// default is no limit. Any other text throws std::invalid_argument.
class Budget {
 public:
  // Implicit, so that options read as `{.memory_budget = "40%"}`.
  // NOLINTBEGIN(google-explicit-constructor)
  Budget() = default;
  Budget(std::nullopt_t /*none*/) {}
  Budget(const char* text) : rule_(detail::parse_budget(text)) {}
  Budget(const std::string& text) : rule_(detail::parse_budget(text)) {}
  Budget(std::string_view text) : rule_(detail::parse_budget(text)) {}
  template <std::integral Bytes>
    requires(!std::same_as<Bytes, bool>)
  Budget(Bytes bytes) : Budget(std::to_string(bytes)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend const detail::BudgetRule& detail::rule_of(const Budget& budget);

  detail::BudgetRule rule_;
};

}  // namespace refleet
