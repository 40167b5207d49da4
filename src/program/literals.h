#pragma once

#include <string_view>

#include "program/program.h"

namespace refleet::detail {

/// The op's schema must have it.
inline const c10::IValue& argument_named(const Op& op, std::string_view name) {
  return op.arguments[op.handle->schema().argumentIndexWithName(name).value()];
}

}  // namespace refleet::detail
