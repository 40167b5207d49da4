#include "compile/capture/follower.h"

#include <algorithm>

#include "compile/capture/capture.h"
#include "ir/comparison.h"

namespace refleet::detail {

const Capture* Follower::find(const Op& op) const {
  const auto found = std::ranges::find_if(
      candidates_, [&](const Capture* earlier) { return continues_with(earlier->program, op); });
  return found == candidates_.end() ? nullptr : *found;
}

void Follower::advance(const Op& op, const Capture* found) {
  const std::size_t id = program_.ops.size();
  std::erase_if(candidates_, [&](const Capture* earlier) {
    if (earlier != found && !continues_with(earlier->program, op)) {
      return true;
    }
    const Op& known = earlier->program.ops[id];
    return known.results != op.results || known.writes != op.writes;
  });
  guards_ += op.guard ? 1 : 0;
}

bool Follower::continues_with(const Program& earlier, const Op& op) const {
  const std::size_t id = program_.ops.size();
  if (id >= earlier.ops.size() || !same_call(earlier.ops[id], op)) {
    return false;
  }
  if (const RngUse* rng = op.rng();
      rng != nullptr && earlier.generators[rng->generator].generator !=
                            program_.generators[rng->generator].generator) {
    return false;
  }
  return std::ranges::all_of(op.operands, [&](const Operand& operand) {
    return operand.ref.value == kNone || has_same_data(earlier, operand.ref.value);
  });
}

bool Follower::has_same_data(const Program& earlier, ValueId value) const {
  const Value& was = earlier.values[value];
  const Value& now = program_.values[value];
  if (was.origin != Value::Origin::kConstant) {
    return was.origin == now.origin && was.bytes == now.bytes;
  }
  if (now.origin == Value::Origin::kConstant) {
    return same_bytes(was.constant, now.constant);
  }
  // Only the step's end tells whether a tensor that no op has made is a constant.
  const auto buffer = std::ranges::find(buffers_.outliving(), value, &Buffer::first);
  if (buffer == buffers_.outliving().end()) {
    return false;
  }
  const AllowedAccess access({&*buffer, 1});
  return same_bytes(was.constant, (*buffer)->first_contents());
}

}  // namespace refleet::detail
