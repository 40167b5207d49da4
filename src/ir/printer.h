#pragma once

#include <string>

#include "ir/program.h"
#include "ir/schedule.h"

namespace refleet::detail {

/// One line, as in "%7: f32[4, 8] = aten::mm(%1, %6 as f32[16, 8])".
std::string print_op(const Program& program, const Op& op);

/// The whole program as text, which parse_program() reads back.
std::string to_text(const Program& program);

/// The ops in the order of `schedule`, with each repeat marked.
std::string print_program(const Program& program, const Schedule& schedule);

}  // namespace refleet::detail
