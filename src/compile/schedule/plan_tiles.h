// Plans a short program, such as a model's head and loss, in milliseconds: it is tiled just finely
// enough, and runs tile by tile. There is no search, and no op is timed.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "ir/program.h"
#include "ir/schedule.h"

namespace refleet::detail {

struct TilePlan {
  Program program;
  Schedule schedule;
  std::int64_t peak_bytes = 0;
  bool is_tiled = false;
  /// If it needs more than it was given: sentences on what tiling could not cut, each after a
  /// space.
  std::string whole_values;
};

/// The plan with the largest tiles that needs at most `tile_bytes` beside the `output_bytes` of the
/// program's outputs, or else the smallest plan. No tile of a value need be over `value_bytes`.
/// Rounding may differ from the program's.
TilePlan plan_tiles(const Program& program, std::span<const at::Tensor> inputs,
                    std::int64_t output_bytes, std::int64_t tile_bytes, std::int64_t value_bytes);

}  // namespace refleet::detail
