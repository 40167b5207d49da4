#include "recompute/replay_context.h"

#include <algorithm>

#include "interop/tensor/generators.h"

namespace refleet::detail {

ReplayContext::ReplayContext(bool with_generators) {
  if (with_generators) {
    streams_ = named_streams();
    for (const at::Generator& generator : default_generators()) {
      add(generator);
    }
  }
}

void ReplayContext::add(const at::Generator& generator) {
  if (streams_ && std::ranges::count(generators_, generator, &SavedGenerator::generator) == 0) {
    generators_.push_back({.generator = generator, .state = copy_of(generator)});
  }
}

ReplayContext ReplayContext::swap_in() const {
  ReplayContext replaced(streams_ != nullptr);
  for (const SavedGenerator& saved : generators_) {
    replaced.add(saved.generator);
  }
  // A replay's casts must neither outlive it nor come from before it.
  ReplayContext uncached = *this;
  uncached.autocast_.caches_casts = false;
  uncached.install();
  return replaced;
}

void ReplayContext::install() const {
  autocast_.install();
  if (streams_) {
    set_named_streams(streams_);
  }
  for (const SavedGenerator& saved : generators_) {
    assign_state(saved.generator, saved.state);
  }
}

}  // namespace refleet::detail
