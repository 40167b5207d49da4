// Runs passes by name, verifies the program after each, and prints it on request.
#pragma once

#include <refleet/strategy.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "compile/passes/passes.h"

namespace refleet::detail {

/// What passes are given beside the program, and what they report.
struct PassContext {
  OpProfiler& profiler;
  RecomputeConfigs recompute;
  bool exact = true;
  /// As in TileSizes.
  std::int64_t large_bytes = 0;
  std::int64_t tile_bytes = 0;

  bool has_tiled = false;
  FusionNotes fusion_notes;
};

struct Pass {
  std::string_view name;
  void (*run)(Program& program, PassContext& context);
};

std::span<const Pass> all_passes();

/// Throws std::logic_error, naming the pass, if one leaves the program invalid. The environment
/// variable REFLEET_PRINT_AFTER lists the passes after which the program goes to stderr, or is
/// "all".
void run_passes(std::initializer_list<std::string_view> names, Program& program,
                PassContext& context);

}  // namespace refleet::detail
