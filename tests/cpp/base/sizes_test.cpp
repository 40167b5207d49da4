#include "base/sizes.h"

#include <gmock/gmock.h>
#include <refleet/budget.h>

namespace refleet::detail {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Budget, ReadsSizesAsPeopleTypeThem) {
  EXPECT_EQ(parse_budget("1.5GiB").bytes, 1'610'612'736);
  EXPECT_EQ(parse_budget(" 2 gb\n").bytes, 2'000'000'000);
  EXPECT_EQ(parse_budget("2\u00A0gib").bytes, 2'147'483'648);
  EXPECT_EQ(parse_budget("512Mi").bytes, 536'870'912);
  EXPECT_EQ(parse_budget("1e3").bytes, 1000);
  EXPECT_EQ(parse_budget("12.5 %").percent, 12.5);
  EXPECT_EQ(parse_budget("MIN").kind, BudgetRule::Kind::kSmallest);
  EXPECT_EQ(rule_of(Budget(std::size_t{4096})).bytes, 4096);
  EXPECT_EQ(rule_of(Budget(std::nullopt)).kind, BudgetRule::Kind::kNone);
  EXPECT_EQ(percent_of(46'319, 80), 37'056);
  EXPECT_EQ(percent_of(1000, 70), 700);
}

TEST(Budget, RefusesAllElse) {
  for (const char* text : {"lots", "-1", "0", "", "GiB", "1 2", "0.4", "inf", "1,5GiB", "3 GiBs"}) {
    EXPECT_THAT([&] { parse_budget(text); }, ThrowsMessage<std::invalid_argument>(HasSubstr(text)));
  }
}

TEST(Budget, ResolvesToBytes) {
  const auto resolved = [](const char* text) {
    return resolve_budget(parse_budget(text), 1000, [] { return 2000; });
  };
  EXPECT_EQ(resolved("300"), 300);
  EXPECT_EQ(resolved("40%"), 400);
  EXPECT_EQ(resolved("auto"), 1800);
  EXPECT_EQ(resolved("none"), kUnlimitedBytes);
  EXPECT_EQ(resolved("min"), std::nullopt);
}

}  // namespace
}  // namespace refleet::detail
