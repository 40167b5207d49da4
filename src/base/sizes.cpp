#include "base/sizes.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "base/format.h"
#include "base/prototxt.h"

namespace refleet::detail {
namespace {

constexpr double kMostBytes = 0x1p62;
/// "auto" leaves the rest of what is free to the optimizer and to fragmentation.
constexpr double kAutoPercent = 90;
constexpr std::string_view kPrefixes = "kmgt";

std::string_view trimmed(std::string_view text) {
  // The last three are the non-breaking and thin spaces of text copied from a web page.
  constexpr std::array<std::string_view, 7> kSpaces{" ",      "\t",     "\r",    "\n",
                                                    "\u00A0", "\u2009", "\u202F"};
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : kSpaces) {
      text.remove_prefix(text.starts_with(space) ? space.size() : 0);
      text.remove_suffix(text.ends_with(space) ? space.size() : 0);
    }
  }
  return text;
}

std::optional<double> bytes_per(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") {
    return 1;
  }
  const std::size_t power = kPrefixes.find(unit[0]);
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos || (rest != "b" && rest != "ib" && rest != "i")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power) + 1);
}

}  // namespace

BudgetRule parse_budget(std::string_view text) {
  const auto refusal = [&](std::string_view reason) {
    return std::invalid_argument(format(
        R"(the memory budget {} {}. Give a number of bytes, a size such as "1.5GiB" or "800MB", )"
        R"(a share of the plain step's peak such as "40%", "min" or "auto".)",
        prototxt::excerpt(text), reason));
  };
  std::string lower(trimmed(text));
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  if (lower == "none") {
    return {};
  }
  if (lower == "auto" || lower == "min") {
    return {.kind = lower == "auto" ? BudgetRule::Kind::kAuto : BudgetRule::Kind::kSmallest};
  }
  double number = 0;
  const auto [end, error] = std::from_chars(lower.data(), std::to_address(lower.end()), number);
  if (error != std::errc() || !std::isfinite(number)) {
    throw refusal("is not a size");
  }
  if (number <= 0) {
    throw refusal("is not above zero");
  }
  const std::string_view unit = trimmed(std::string_view(lower).substr(end - lower.data()));
  if (unit.starts_with(',')) {
    throw refusal("has a comma, which could mark decimals or thousands; use a point, or nothing");
  }
  if (unit == "%") {
    return {.kind = BudgetRule::Kind::kPercent, .percent = number};
  }
  const std::optional<double> scale = bytes_per(unit);
  if (!scale) {
    throw refusal("has no known unit (B, KB, MB, GB, TB, KiB, MiB, GiB, TiB)");
  }
  if (number * *scale < 1 || (*scale == 1 && std::floor(number) != number)) {
    throw refusal("is not a whole number of bytes");
  }
  return {.kind = BudgetRule::Kind::kBytes,
          .bytes = std::llround(std::min(number * *scale, kMostBytes))};
}

const BudgetRule& rule_of(const Budget& budget) {
  return budget.rule_;
}

std::optional<std::int64_t> resolve_budget(const BudgetRule& rule, std::int64_t plain_peak_bytes,
                                           const std::function<std::int64_t()>& free_bytes) {
  switch (rule.kind) {
    case BudgetRule::Kind::kNone:
      return kUnlimitedBytes;
    case BudgetRule::Kind::kBytes:
      return rule.bytes;
    case BudgetRule::Kind::kPercent:
      return percent_of(plain_peak_bytes, rule.percent);
    case BudgetRule::Kind::kAuto:
      return percent_of(free_bytes(), kAutoPercent);
    case BudgetRule::Kind::kSmallest:
      break;
  }
  return std::nullopt;
}

std::string format_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::string text = format("{} B", bytes);
  for (const char* unit : kUnits) {
    amount /= 1024;
    text = amount >= 1 ? format("{:.1f} {}", amount, unit) : text;
  }
  return text;
}

std::int64_t percent_of(std::int64_t bytes, double percent) {
  const long double share = static_cast<long double>(bytes) * percent / 100;
  return static_cast<std::int64_t>(std::ceil(std::min<long double>(share, kMostBytes)));
}

}  // namespace refleet::detail
