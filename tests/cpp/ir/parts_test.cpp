// The parts below compile().
#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <refleet/budget.h>

#include "base/sizes.h"
#include "ir/printer.h"
#include "ir/verifier.h"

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

TEST(MaskPacking, LosesNothingAtAnyLength) {
  c10::Dispatcher& ops = c10::Dispatcher::singleton();
  const auto pack =
      ops.findSchemaOrThrow("refleet::pack_mask", "").typed<at::Tensor(const at::Tensor&)>();
  const auto unpack = ops.findSchemaOrThrow("refleet::unpack_mask", "")
                          .typed<at::Tensor(const at::Tensor&, std::int64_t, std::int64_t)>();
  at::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const std::int64_t length : {0, 1, 31, 1024, 1025, 300'001}) {
      for (const double share : {0.0, 0.7, 1.0}) {
        const at::Tensor mask = at::empty({length}, dtype).bernoulli_(share).div_(0.7);
        const at::Tensor packed = pack.call(mask);
        EXPECT_LE(packed.nbytes(), (length / 8) + 300);
        for (const std::int64_t first : {std::int64_t{0}, length / 3}) {
          EXPECT_TRUE(unpack.call(packed, first, length - first).equal(mask.slice(0, first)))
              << dtype << " " << length;
        }
      }
    }
  }
}

/// %1 = sin(%0)
Program sine() {
  const TensorMeta meta{.dtype = at::kFloat, .sizes = {4}, .strides = {1}};
  Op op{.kind = Call(c10::Dispatcher::singleton().findSchemaOrThrow("aten::sin", ""))};
  op.call().arguments.resize(1);
  op.operands = {{.ref = {.value = 0, .meta = meta}}};
  op.results = {{.value = 1, .meta = meta}};
  op.made = {1};
  Program program;
  program.values = {{.origin = Value::Origin::kInput, .bytes = 16, .type_name = "f32[4]"},
                    {.bytes = 16, .type_name = "f32[4]"}};
  program.inputs = {{.value = 0, .final_value = 0}};
  program.outputs = op.results;
  program.set_ops({op});
  return program;
}

TEST(Program, Prints) {
  EXPECT_EQ(print_program(sine(), {{.op = 0}, {.op = 0}}),
            "%0: f32[4] = input 0\n"
            "%1: f32[4] = aten::sin(%0)\n"
            "%1: f32[4] = aten::sin(%0) recomputed\n"
            "return %1\n");
}

TEST(Program, VerifierNamesTheOpAndTheFault) {
  EXPECT_NO_THROW(verify(sine()));
  const auto rejects = [](const auto& spoil, const char* fault) {
    Program program = sine();
    spoil(program.ops[0]);
    EXPECT_THAT([&] { verify(program); },
                ThrowsMessage<std::logic_error>(HasSubstr(std::string("(aten::sin) ") + fault)));
  };
  rejects([](Op& op) { op.operands[0].ref.value = 1; }, "uses a value before");
  rejects([](Op& op) { op.operands[0].ref.meta.offset = 1; }, "reaches past");
  rejects([](Op& op) { op.made = {0}; }, "makes a value that is not");
  rejects([](Op& op) { op.call().rng = RngUse(); }, "draws from a state");
  rejects([](Op& op) { op.call().arguments.clear(); }, "has the wrong arguments");
}

}  // namespace
}  // namespace refleet::detail
