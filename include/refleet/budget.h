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

/// A limit on the tensor bytes that a step holds above what exists between steps: a number of
/// bytes, a size ("1.5GiB", "800 MB"), "auto" (what the device has free), or none. Or, for each
/// input shape: "40%" of the plain step's peak, or "min" (the smallest found that at most doubles
/// the step's time). Anything else throws std::invalid_argument.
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
