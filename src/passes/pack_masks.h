#pragma once

#include "program/program.h"

namespace refleet::detail {

/// Packs each large CPU dropout mask into bits, and has its readers read an unpacked copy. Drawing
/// a mask again is among the dearest ops per byte; the planner can now repeat the unpacking
/// instead.
void pack_masks(Program& program);

}  // namespace refleet::detail
