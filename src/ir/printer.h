// Programs as text. docs/contributing.md describes the syntax.
#pragma once

#include <string>

#include "ir/program.h"
#include "ir/schedule.h"

namespace refleet::detail {

/// Everything that passes, the planner and the executor read. parse_program() reads it back.
std::string to_text(const Program& program);

/// A shorter form for users, with no strides or measurements: the ops in the order of `schedule`,
/// with each repeat marked.
std::string print_program(const Program& program, const Schedule& schedule);

/// One op in that shorter form, as in "%7: f32[4, 8] = aten::mm(%1, %6 as f32[16, 8])".
std::string print_op(const Program& program, const Op& op);

}  // namespace refleet::detail
