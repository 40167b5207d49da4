#include <c10/util/ScopeExit.h>
#include <gmock/gmock.h>
#include <refleet/compile.h>
#include <torch/nn/modules.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "ir/parser.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "support/programs.h"

namespace refleet::detail {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Program sine() {
  return parse_program("%0: f32[4] = input 0  %1: f32[4] = aten::sin(%0)  return %1");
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

TEST(Program, TextKeepsEveryFieldAndKindOfLiteral) {
  const std::string text =
      R"(program {generators=[{device=cpu final_state=1}] generator_states=2 scope_ends=[{name="a \"b\"" ops_before=1}]}
%0: bf16[2, 3] {bytes=64} = input 0 {bumps_version}
%1: ComplexFloat[2] = input 1
%2: u8[2] = constant 0x00ff
%3: bf16[3, 2] = aten::mul.Tensor(%0 as bf16[3, 2] {strides=[1, 3] offset=4 requires_grad}, 2.0) results(%3 {strides=[1, 3]}) {grad_enabled autocast=bf16 keys=7 recompute_id=0 excluded_from_recompute module="m" location="f.py:1" seconds=1e-07 temporary_bytes=8 plain_bytes=9}
%4: ComplexFloat[2] = aten::add.Tensor(%1 {conjugated}, 1-0.5j, 2) {is_inferred in_backward tile_group=1 tile=2 is_estimated packs_bytes=3}
%5: bf16[2, 3] {bytes=64} = aten::bernoulli_.float(%0, 0.5, generator cpu) overwrites(%0 -> %5) {rng={state_after=1 argument=2}}
%6: bf16[3, 2] = aten::gelu(%3, "tanh")
%7: bf16[3, 2] = aten::full_like(like bf16[3, 2], -inf, None, None, cpu, False, None)
%8: bf16[1] = aten::index.Tensor(%6, [None, %2])
%9: bf16[3, 2] = aten::add.Tensor(%7, zeros like bf16[3, 2], 1)
aten::_local_scalar_dense(%2 as u8[]) {guard="0" has_side_effect}
accumulate_grad(input 0, %9 as bf16[2, 3])
store %5 in %0
return %8, %4
)";
  EXPECT_EQ(to_text(parse_program(text)), text);
}

TEST(Program, TheExampleInTheDocsReadsBack) {
  std::ostringstream page;
  page << std::ifstream(DOCS_FOLDER "/contributing.md").rdbuf();
  const std::string text = split(split(page.str(), "```text\n").at(1), "```")[0];
  EXPECT_EQ(to_text(parse_program(text)), text);
}

TEST(Program, ParserNamesTheLineAndWhatItExpected) {
  const auto rejects = [](const std::string& line, const std::string& expected) {
    EXPECT_THAT([&] { parse_program("%0: f32[4] = input 0\n" + line); },
                ThrowsMessage<std::invalid_argument>(
                    HasSubstr("line 2 of the program: expected " + expected)));
  };
  rejects("%1: f32[4] = aten::sine(%0)", "the name of an op");
  rejects("%1: f32[4] = aten::sin(%7)", "a line that declares %7");
  rejects("%1: f32[4] = aten::sin(%0, 1)", "at most 1 arguments");
  rejects("%1: f32[4] = aten::mul.Tensor(%0)", "the argument other");
  rejects("%1: f33[4] = aten::sin(%0)", "a dtype");
  rejects("%1: f32[4] = aten::sin(%0 {strides=[1, 1]})", "one stride for each size");
  rejects("%1: f32[4] = aten::sin(%0) {colour=3}", "the name of a field");
  rejects("%1: f32[4] = aten::sin(%0) {module=\"m", "the end of a string");
  rejects("%1: f32[1] = constant 0x00", "4 bytes");
  rejects("%1: f32[4] = aten::sin(%0) store %0 in %1", "an input to store in");
  rejects("%1: f32[4] = refleet::fused([%0], <> {nodes=[{op=copy}] results=[{}]})",
          "a device that fuses");
  rejects("%99999999: f32[1] = input 1", "a value's number below");
}

/// Sets REFLEET_PRINT_AFTER, and returns the programs that compiling the step prints.
std::vector<std::string> printed_programs(const char* passes, const std::function<void()>& step) {
  setenv("REFLEET_PRINT_AFTER", passes, 1);
  testing::internal::CaptureStderr();
  std::string printed;
  {
    const auto stop = c10::make_scope_exit([&] {
      unsetenv("REFLEET_PRINT_AFTER");
      printed = testing::internal::GetCapturedStderr();
    });
    step();
  }
  std::vector<std::string> programs;
  for (const std::string& part : split(printed, "# after ")) {
    if (!part.empty()) {
      programs.push_back(part.substr(part.find('\n') + 1));
    }
  }
  return programs;
}

TEST(Program, TextAfterEachPassReadsBackAndGivesAutogradsGradients) {
  namespace nn = torch::nn;
  at::manual_seed(0);
  nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(3, 8, 3)), nn::ReLU(), nn::MaxPool2d(2),
                       nn::Flatten(), nn::Linear(200, 256), nn::Dropout(0.25), nn::ReLU(),
                       nn::Linear(256, 512));
  const auto loss_fn = [&](const at::Tensor& x) {
    return (model->forward(x).relu() * 2 + 1).log_softmax(1).mean();
  };
  const std::vector<std::string> programs = printed_programs("all", [&] {
    compile(loss_fn, model, {.memory_budget = "min", .exact = false})(at::randn({64, 3, 12, 12}));
  });
  ASSERT_THAT(programs.back(), testing::AllOf(HasSubstr("refleet::fused"), HasSubstr("tile=1")));

  std::vector<at::Tensor> inputs = model->parameters();
  inputs.push_back(at::randn({64, 3, 12, 12}));
  const auto gradients = [&](const std::function<void()>& step) {
    model->zero_grad();
    at::manual_seed(1);
    step();
    std::vector<at::Tensor> all;
    for (const at::Tensor& weight : model->parameters()) {
      all.push_back(weight.grad().flatten());
    }
    return at::cat(all);
  };
  const at::Tensor expected = gradients([&] { loss_fn(inputs.back()).backward(); });
  for (const std::string& text : programs) {
    const Program program = parse_program(text);
    ASSERT_EQ(to_text(program), text);
    ASSERT_TRUE(gradients([&] { run_in_order(program, inputs); }).allclose(expected, 1e-4, 1e-7));
  }
}

TEST(Program, IsPrintedAfterTheNamedPassesOnly) {
  torch::nn::Linear model(2, 2);
  const auto step = [&] {
    compile([&](const at::Tensor& x) { return model(x).sum(); }, model)(at::ones({2}));
  };
  EXPECT_EQ(printed_programs("fold_constants, fuse", step).size(), 2);
  EXPECT_THAT([&] { printed_programs("fusion", step); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("there is no pass \"fusion\"")));
}

}  // namespace
}  // namespace refleet::detail
