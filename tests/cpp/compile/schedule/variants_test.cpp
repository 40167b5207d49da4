#include "compile/schedule/variants.h"

#include <gmock/gmock.h>

#include "backend/memory_meter.h"
#include "base/format.h"
#include "ir/parser.h"
#include "ir/printer.h"

namespace refleet::detail {
namespace {

/// A loss over logits, with the gradient of the hidden states. No op has a cost.
Program loss_head(std::int64_t rows, std::int64_t classes) {
  return parse_program(format(R"(
%0: f32[{0}, 64] = input 0
%1: f32[{1}, 64] = input 1
%2: i64[{0}] = input 2
%3: f32[] = input 3
%4: f32[{0}, {1}] = aten::mm(%0, %1 as f32[64, {1}] {{strides=[1, 64]}})
%5: f32[{0}, {1}] = aten::_log_softmax(%4, 1, False)
%6: f32[], %7: f32[] = aten::nll_loss_forward(%5, %2, None, 1, -100)
%8: f32[{0}, {1}] = aten::nll_loss_backward(%3, %5, %2, None, 1, -100, %7)
%9: f32[{0}, {1}] = aten::_log_softmax_backward_data(%8, %5, 1, 6)
%10: f32[{0}, 64] = aten::mm(%9, %1)
return %6, %10
)",
                              rows, classes));
}

Program finest_variant(const Program& program, Timing timing, OpProfiler& profiler) {
  const PassOptions passes{.exact = false, .timing = timing};
  Variants variants(program, passes, profiler, std::nullopt);
  return variants.make(variants.finest(), kUnlimitedBytes).value();
}

std::string without_costs(Program program) {
  for (Op& op : program.ops) {
    op.cost = {};
  }
  return to_text(program);
}

TEST(EstimatedTiming, RunsNoOpAtTheSizeOfATile) {
  const auto meter = MemoryMeter::start(c10::kCPU, kUnlimitedBytes);
  OpProfiler profiler = OpProfiler::estimating(c10::kCPU);
  const Program tiled = finest_variant(loss_head(8192, 50000), Timing::kEstimated, profiler);
  // One tile's logits take 24 MiB.
  EXPECT_LT(meter->peak(), 2 << 20);
  EXPECT_GT(tiled.ops.size(), 64 * 4);
  for (const Op& op : tiled.ops) {
    EXPECT_GT(op.cost.seconds, 0) << op.name();
  }
}

TEST(EstimatedTiming, GivesTheProgramThatMeasuringGives) {
  const Program program = loss_head(300, 1000);
  OpProfiler estimating = OpProfiler::estimating(c10::kCPU);
  OpProfiler measuring(program, {}, kUnlimitedBytes, kUnlimitedBytes);
  EXPECT_EQ(without_costs(finest_variant(program, Timing::kEstimated, estimating)),
            without_costs(finest_variant(program, Timing::kAsCaptured, measuring)));
}

TEST(EstimatedTiming, TakesLayoutsFromMetaKernelsWhereNoSampleCanBeCut) {
  const Program program = parse_program(R"(
%0: f32[65536, 65536] = input 0
%1: f32[65536, 65536] = aten::tril(%0, 0)
return %1
)");
  const OpProfile profile = OpProfiler::estimating(c10::kCPU).profile(program.ops[0]);
  EXPECT_EQ(profile.results.at(0).meta, program.ops[0].results[0].meta);
  EXPECT_EQ(profile.results[0].device, c10::Device(c10::kCPU));
}

}  // namespace
}  // namespace refleet::detail
