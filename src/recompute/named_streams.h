// The state behind RngStateTracker: named random streams, each of which takes the default
// generators' place inside its scope.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace refleet::detail {

struct NamedStream {
  std::uint64_t seed = 0;
  /// One for each default generator, once the stream has been used. While a scope is open, these
  /// hold the states that the default generators had before it. Replaced, never drawn from.
  std::vector<at::Generator> states;
  bool is_open = false;
};

/// Never changed once it is shared, so that a region saves them all by copying a pointer.
using NamedStreams = std::shared_ptr<const std::map<std::string, NamedStream>>;

NamedStreams named_streams();
void set_named_streams(NamedStreams streams);

/// The CPU's generator, and the current accelerator's if there is one.
std::vector<at::Generator> default_generators();

}  // namespace refleet::detail
