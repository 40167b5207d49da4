// Each pass has a file NAME.ir beside this one. Lines of "====" separate its cases. A case is a
// program, a line of "----", and the program that the pass must give; with no such line the pass
// must change nothing. Both programs also run, and must compute the same.
//
// A comment in a case may set "inexact", "large_bytes=N" or "checkpoint=NAME" after "# options:".
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "compile/passes/pass_runner.h"
#include "ir/parser.h"
#include "ir/printer.h"
#include "support/programs.h"

namespace refleet::detail {
namespace {

void read_options(const std::string& text, PassContext& context) {
  const std::vector<std::string> parts = split(text, "# options: ");
  for (const std::string& option : split(parts.size() > 1 ? split(parts[1], "\n")[0] : "", " ")) {
    const std::vector<std::string> setting = split(option, "=");
    if (setting[0] == "inexact") {
      context.exact = false;
    } else if (setting[0] == "large_bytes") {
      context.large_bytes = std::stoll(setting.at(1));
    } else if (setting[0] == "checkpoint") {
      context.recompute.checkpoints.push_back(setting.at(1));
    } else {
      EXPECT_EQ(option, "") << "is no option";
    }
  }
}

/// The outputs, the inputs as the program leaves them, their gradients, and the next random number.
std::vector<at::Tensor> all_results(const Program& program) {
  at::manual_seed(0);
  std::vector<at::Tensor> inputs;
  for (const Input& input : program.inputs) {
    const TensorMeta type = parse_type(program.values[input.value].type_name);
    inputs.push_back(c10::isFloatingType(type.dtype) ? at::randn(type.sizes, type.dtype)
                                                     : at::randint(2, type.sizes, type.dtype));
  }
  std::vector<at::Tensor> results = run_in_order(program, inputs);
  for (const at::Tensor& input : inputs) {
    results.push_back(input);
    results.push_back(input.grad().defined() ? input.grad() : at::zeros({}));
  }
  results.push_back(at::rand({1}));
  return results;
}

void check_case(std::string_view pass, const std::string& text) {
  const std::vector<std::string> halves = split(text, "----\n");
  const Program before = parse_program(halves.front());
  OpProfiler profiler(before, {}, kUnlimitedBytes, kUnlimitedBytes);
  PassContext context{.profiler = profiler};
  read_options(text, context);
  Program after = before;
  run_passes({pass}, after, context);
  for (Op& op : after.ops) {
    op.cost = {};
  }
  const std::string found = to_text(after);
  EXPECT_TRUE(found == to_text(parse_program(halves.back()))) << "The pass gave:\n" << found;

  const std::vector<at::Tensor> expected = all_results(before);
  const std::vector<at::Tensor> results = all_results(after);
  for (std::size_t index = 0; index < expected.size(); ++index) {
    EXPECT_TRUE(context.exact ? results.at(index).equal(expected[index])
                              : results.at(index).allclose(expected[index], 1e-4, 1e-5))
        << "result " << index;
  }
}

TEST(Passes, RewriteTheirCasesAsWritten) {
  for (const Pass& pass : all_passes()) {
    const auto path = std::filesystem::path(PASS_CASES) / (std::string(pass.name) + ".ir");
    SCOPED_TRACE(path.string());
    std::ostringstream file;
    file << std::ifstream(path).rdbuf();
    EXPECT_THAT(file.str(), testing::HasSubstr("----\n"))
        << "Each pass needs a case that it changes.";
    for (const std::string& text : split(file.str(), "====\n")) {
      EXPECT_NO_THROW(check_case(pass.name, text));
    }
  }
}

}  // namespace
}  // namespace refleet::detail
