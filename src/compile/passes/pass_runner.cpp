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
    {"mark_segments",
     [](auto& program, auto& context) { mark_segments(program, context.recompute); }},
    {"sink_grad_accumulation", alone<sink_grad_accumulation>},
    {"dce", alone<dce>},
    {"cse", alone<cse>},
    {"fold_guards", alone<fold_guards>},
    {"fold_constants", alone<fold_constants>},
    {"draw_packed_masks", alone<draw_packed_masks>},
    {"drop_unread_operands", alone<drop_unread_operands>},
    {"split_batch_norms",
     [](auto& program, auto& context) {
       split_batch_norms(program, context.profiler, context.exact);
     }},
    {"split_causal_attention", with_profiler<split_causal_attention>},
    {"split_layer_norms", alone<split_layer_norms>},
    {"split_convolutions", with_profiler<split_convolutions>},
    {"pack_saved_values", with_profiler<pack_saved_values>},
    {"split_means",
     [](auto& program, auto& context) { split_means(program, context.large_bytes); }},
    {"split_nll_losses",
     [](auto& program, auto& context) { split_nll_losses(program, context.large_bytes); }},
    {"tile",
     [](auto& program, auto& context) {
       context.has_tiled = tile(program, context.profiler, context.large_bytes);
     }},
    {"fuse_safe_softmax", alone<fuse_safe_softmax>},
    {"fuse",
     [](auto& program, auto& context) { fuse(program, context.exact, context.fusion_notes); }},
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
