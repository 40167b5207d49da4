// Reads a program from the text that to_text() writes, so that a pass can be run, and tested, by
// itself.
#pragma once

#include <string_view>

#include "ir/program.h"

namespace refleet::detail {

/// Text cannot name objects of a process. So tensors that the step found in its closure become
/// ordinary inputs, and each generator becomes the default one of its device. Arguments that end a
/// call may be left out if they have defaults, and "#" starts a comment. Values are numbered below
/// 2^22.
///
/// Throws std::invalid_argument, with the line, for bad syntax, and what verify() throws for a
/// program that is not valid.
Program parse_program(std::string_view text);

/// A contiguous tensor of a type such as "f32[4, 8]".
TensorMeta parse_type(std::string_view text);

}  // namespace refleet::detail
