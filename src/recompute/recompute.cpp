// The public recompute(): runs a region, or under a capture only marks its ops.
#include <c10/util/ScopeExit.h>
#include <refleet/recompute.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/refusal.h"
#include "base/scope_names.h"
#include "recompute/checkpoint_listener.h"
#include "recompute/moved_inputs.h"
#include "recompute/region.h"
#include "recompute/region_settings.h"

namespace refleet {
namespace detail {
namespace {

/// Regions may nest this deep. Each level takes stack in forward and again in backward.
constexpr int kDeepestNesting = 100;

std::atomic<std::int64_t> region_count = 0;
thread_local int offload_requests = 0;

RegionOptions offloading_all(const std::vector<at::Tensor>& inputs, RegionOptions options) {
  options.offload.resize(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    options.offload[index] = options.offload[index] || unusual_kind(inputs[index]) == nullptr;
  }
  return options;
}

std::vector<at::Tensor> run_marked(CheckpointListener& listener, RegionFunction& function,
                                   const RegionOptions& options) {
  if (moves_inputs(options) || offload_requests > 0) {
    throw Refusal("a recomputed region asks for offload or partition, which a program does not do",
                  "Turn them off and give a memory budget")
        .at({});
  }
  listener.enter_region();
  const auto leave = c10::make_scope_exit([&] { listener.leave_region(); });
  return function.run();
}

}  // namespace

CheckpointListener*& CheckpointListener::current() {
  thread_local CheckpointListener* listener = nullptr;
  return listener;
}

std::shared_ptr<void> RegionFunction::pack_saved_tensors(Packer packer) {
  return detail::pack_saved_tensors([packer = std::move(packer)](const at::Tensor& tensor) {
    Unpacker unpacker = packer(tensor);
    if (!unpacker) {
      throw ReplayComplete();  // NOLINT(bugprone-std-exception-baseclass)
    }
    return unpacker;
  });
}

std::vector<at::Tensor> run_region(const std::shared_ptr<RegionFunction>& function,
                                   const std::vector<at::Tensor>& inputs,
                                   const RegionOptions& options) {
  if (!c10::GradMode::is_enabled()) {
    return function->run();
  }
  ++region_count;
  if (CheckpointListener* listener = CheckpointListener::current()) {
    return run_marked(*listener, *function, options);
  }
  thread_local int depth = 0;
  const auto leave = c10::make_scope_exit([] { --depth; });
  if (++depth > kDeepestNesting) {
    throw std::invalid_argument(
        format("recomputed regions may nest at most {} deep", kDeepestNesting));
  }
  // An outer region discards an inner one's inputs anyway, and its replay must save the same.
  const bool offloads_all = offload_requests > 0 && depth == 1 && !is_recomputing();
  const RegionOptions moves = offloads_all ? offloading_all(inputs, options) : options;
  const InputKeeper keeper = input_mover(inputs, moves);
  const auto region = std::make_shared<Region>(function, inputs, options.preserve_rng_state);
  return options.use_reentrant ? run_reentrant(region, inputs, keeper)
                               : region->run(inputs, keeper);
}

std::shared_ptr<void> offload_regions() {
  ++offload_requests;
  return {&offload_requests, [](int* requests) { --*requests; }};
}

std::int64_t regions_run() {
  return region_count;
}

std::vector<bool> select_offloaded(const std::vector<int>& argument_of_input, int argument_count,
                                   const std::vector<int>& indices) {
  for (const int index : indices) {
    if (index < 0 || index >= argument_count) {
      throw std::invalid_argument(
          format("offload_indices has {}, but the function is given {} positional arguments, "
                 "counted from 0",
                 index, argument_count));
    }
  }
  std::vector<bool> selected;
  selected.reserve(argument_of_input.size());
  for (const int argument : argument_of_input) {
    selected.push_back(std::ranges::count(indices, argument) > 0);
  }
  return selected;
}

std::vector<std::size_t> chunk_ends(std::size_t layers, std::optional<int> segments) {
  const auto count = segments.value_or(static_cast<int>(std::lround(std::sqrt(layers))));
  if (count < 1 || std::cmp_greater(count, layers)) {
    throw std::invalid_argument(
        format("cannot cut {} layers into {} segments; give from 1 to as many as there are layers",
               layers, count));
  }
  std::vector<std::size_t> ends;
  for (int chunk = 1; chunk < count; ++chunk) {
    ends.push_back(chunk * (layers / count));
  }
  return ends;
}

ExcludedOps::ExcludedOps() {
  if (CheckpointListener* listener = CheckpointListener::current()) {
    listener->enter_exclusion();
  }
}

ExcludedOps::~ExcludedOps() {
  if (CheckpointListener* listener = CheckpointListener::current()) {
    listener->leave_exclusion();
  }
}

}  // namespace detail

NameScope::NameScope(const std::string& name) {
  std::vector<std::string>& names = detail::scope_names();
  names.push_back(names.empty() ? name : names.back() + "." + name);
}

NameScope::~NameScope() {
  std::vector<std::string>& names = detail::scope_names();
  if (detail::CheckpointListener* listener = detail::CheckpointListener::current()) {
    listener->end_scope(std::move(names.back()));
  }
  names.pop_back();
}

}  // namespace refleet
