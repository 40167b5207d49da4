#include "compile/passes/pass_runner.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <ranges>
#include <stdexcept>
#include <vector>

#include "base/format.h"
#include "compile/passes/mark_segments.h"
#include "ir/printer.h"
#include "ir/verifier.h"

namespace refleet::detail {
namespace {

template <void (*Run)(Program&)>
void alone(Program& program, PassContext& /*context*/) {
  Run(program);
}

template <void (*Run)(Program&, OpProfiler&)>
void with_profiler(Program& program, PassContext& context) {
  Run(program, context.profiler);
}

constexpr auto kPasses = std::to_array<Pass>({
    {.name = "mark_segments",
     .run = [](auto& program, auto& context) { mark_segments(program, context.recompute); }},
    {.name = "sink_grad_accumulation", .run = alone<sink_grad_accumulation>},
    {.name = "dce", .run = alone<dce>},
    {.name = "cse", .run = alone<cse>},
    {.name = "fold_guards", .run = alone<fold_guards>},
    {.name = "fold_constants", .run = alone<fold_constants>},
    {.name = "draw_packed_masks", .run = alone<draw_packed_masks>},
    {.name = "drop_unread_operands", .run = alone<drop_unread_operands>},
    {.name = "split_batch_norms",
     .run = [](auto& program,
               auto& context) { split_batch_norms(program, context.profiler, context.exact); }},
    {.name = "split_causal_attention", .run = with_profiler<split_causal_attention>},
    {.name = "split_layer_norms", .run = alone<split_layer_norms>},
    {.name = "split_convolutions", .run = with_profiler<split_convolutions>},
    {.name = "pack_saved_values", .run = with_profiler<pack_saved_values>},
    {.name = "split_elementwise_losses", .run = with_profiler<split_elementwise_losses>},
    {.name = "decompose",
     .run = [](auto& program,
               auto& context) { decompose(program, context.profiler, context.large_bytes); }},
    {.name = "split_means",
     .run = [](auto& program, auto& context) { split_means(program, context.large_bytes); }},
    {.name = "split_nll_losses",
     .run = [](auto& program, auto& context) { split_nll_losses(program, context.large_bytes); }},
    {.name = "fuse_cross_entropy", .run = alone<fuse_cross_entropy>},
    {.name = "tile",
     .run =
         [](auto& program, auto& context) {
           context.has_tiled =
               tile(program, context.profiler, {context.large_bytes, context.tile_bytes});
         }},
    {.name = "fuse_safe_softmax", .run = alone<fuse_safe_softmax>},
    {.name = "fuse",
     .run = [](auto& program,
               auto& context) { fuse(program, context.exact, context.fusion_notes); }},
});

const Pass& pass_named(std::string_view name) {
  const auto* pass = std::ranges::find(kPasses, name, &Pass::name);
  if (pass == kPasses.end()) {
    std::vector<std::string_view> names(kPasses.size());
    std::ranges::transform(kPasses, names.begin(), &Pass::name);
    throw std::invalid_argument(format(
        R"(there is no pass "{}". REFLEET_PRINT_AFTER takes "all", or some of these with commas between them: {})",
        name, c10::Join(", ", names)));
  }
  return *pass;
}

bool is_printed(std::string_view name) {
  const char* variable = std::getenv("REFLEET_PRINT_AFTER");
  std::string list = variable == nullptr ? "" : variable;
  std::erase(list, ' ');
  bool is_listed = false;
  for (const auto item : std::views::split(list, ',')) {
    const std::string_view listed(item.begin(), item.end());
    is_listed |= listed == "all" || (!listed.empty() && pass_named(listed).name == name);
  }
  return is_listed;
}

}  // namespace

std::span<const Pass> all_passes() {
  return kPasses;
}

void run_passes(std::initializer_list<std::string_view> names, Program& program,
                PassContext& context) {
  for (const std::string_view name : names) {
    pass_named(name).run(program, context);
    if (is_printed(name)) {
      std::cerr << format("# after {}\n{}", name, to_text(program));
    }
    try {
      verify(program);
    } catch (const std::logic_error& error) {
      throw std::logic_error(format("after the pass {}: {}", name, error.what()));
    }
  }
}

}  // namespace refleet::detail
