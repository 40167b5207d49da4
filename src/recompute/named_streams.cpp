#include "recompute/named_streams.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <refleet/rng_tracker.h>

#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/tensor/generators.h"

namespace refleet {
namespace detail {
namespace {

using Streams = std::map<std::string, NamedStream>;

struct StreamRegistry {
  std::mutex mutex;
  NamedStreams streams = std::make_shared<Streams>();
};

StreamRegistry& stream_registry() {
  static StreamRegistry instance;
  return instance;
}

template <typename Edit>
void edit_streams(const Edit& edit) {
  const std::scoped_lock lock(stream_registry().mutex);
  auto copy = std::make_shared<Streams>(*stream_registry().streams);
  edit(*copy);
  stream_registry().streams = std::move(copy);
}

void swap_with_defaults(NamedStream& stream) {
  const std::vector<at::Generator> defaults = default_generators();
  for (std::size_t index = 0; index < defaults.size(); ++index) {
    if (index == stream.states.size()) {
      stream.states.push_back(copy_of(defaults[index]));
      stream.states.back().set_current_seed(stream.seed);
    }
    assign_state(defaults[index], std::exchange(stream.states[index], copy_of(defaults[index])));
  }
  stream.is_open = !stream.is_open;
}

}  // namespace

NamedStreams named_streams() {
  const std::scoped_lock lock(stream_registry().mutex);
  return stream_registry().streams;
}

void set_named_streams(NamedStreams streams) {
  const std::scoped_lock lock(stream_registry().mutex);
  stream_registry().streams = std::move(streams);
}

std::vector<at::Generator> default_generators() {
  // Not by counting devices: where there is no GPU, fake tensors make torch count one.
  static const bool has_accelerator =
      at::getAccelerator() && at::globalContext().getAcceleratorHooksInterface().isAvailable();
  std::vector<at::Generator> generators{default_generator(c10::kCPU)};
  if (has_accelerator) {
    generators.push_back(
        default_generator({at::getAccelerator().value(), at::accelerator::getDeviceIndex()}));
  }
  return generators;
}

}  // namespace detail

RngStateTracker::Scope::Scope(std::string name) : name_(std::move(name)) {
  detail::edit_streams([&](detail::Streams& streams) {
    const auto stream = streams.find(name_);
    if (stream == streams.end() || stream->second.is_open) {
      throw std::invalid_argument(
          format("the random stream \"{}\" {}", name_,
                 stream == streams.end() ? "does not exist; add() it first" : "is already in use"));
    }
    detail::swap_with_defaults(stream->second);
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out
RngStateTracker::Scope::~Scope() {
  detail::edit_streams([&](detail::Streams& streams) {
    if (const auto stream = streams.find(name_); stream != streams.end()) {
      detail::swap_with_defaults(stream->second);
    }
  });
}

void RngStateTracker::add(const std::string& name, std::uint64_t seed) {
  detail::edit_streams([&](detail::Streams& streams) {
    for (const auto& [other, stream] : streams) {
      if (other == name || stream.seed == seed) {
        throw std::invalid_argument(format(
            "the random stream \"{}\" with the seed {} exists; each needs its own name and seed",
            other, stream.seed));
      }
    }
    streams[name].seed = seed;
  });
}

void RngStateTracker::reset() {
  detail::edit_streams([](detail::Streams& streams) {
    for (const auto& [name, stream] : streams) {
      if (stream.is_open) {
        throw std::invalid_argument(
            format("the random stream \"{}\" is in use; leave its scope first", name));
      }
    }
    streams.clear();
  });
}

RngStateTracker& get_rng_state_tracker() {
  static RngStateTracker tracker;
  return tracker;
}

}  // namespace refleet
