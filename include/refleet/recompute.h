// Activation checkpointing by hand. A region is a call that keeps its inputs but no activations.
// Backward runs it again, which is called the replay.
#pragma once

#include <c10/util/Type.h>
#include <refleet/detail/region_function.h>
#include <refleet/detail/tree.h>
#include <refleet/group.h>
#include <torch/nn/module.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace refleet {

/// Options of recompute().
struct RecomputeOptions {
  /// True makes the region one autograd node. That rules out double backward.
  bool use_reentrant = false;
  /// Whether the replay draws the same random numbers as the first run.
  bool preserve_rng_state = true;
  /// Positions of the arguments whose tensors are offloaded until the replay: from a device to host
  /// memory, or from the CPU to a temporary file.
  std::vector<int> offload_indices{};
};

/// Options of recompute_sequential().
struct RecomputeSequentialOptions {
  /// The number of chunks. The default is about the square root of the number of layers.
  std::optional<int> segments{};
  /// Whether the replay draws the same random numbers as the first run.
  bool preserve_rng_state = true;
  /// As in RecomputeOptions.
  bool use_reentrant = false;
};

/// Options of recompute_hybrid().
struct RecomputeHybridOptions {
  /// The model-parallel ranks, which run the region together.
  Group mp_group;
  /// Offloads every input until the replay, as `offload_indices` does.
  bool offload = false;
  /// Each rank keeps one slice of each input, which must be the same on all of them.
  bool partition = false;
};

/// Names the ops that run while it lives, for reports and for a strategy's `checkpoints`. Nested
/// names are joined with ".". Make one a local variable around a block's forward, as in
/// `const refleet::NameScope scope("block0");`.
class NameScope {
 public:
  explicit NameScope(const std::string& name);
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;
  ~NameScope();
};

/// Whether this thread is in the replay of a region.
bool is_recomputing();

namespace detail {

/// Calls a callable, a module, or a pointer to a module.
template <typename Function, typename... Arguments>
auto call(Function& function, Arguments&&... arguments) {
  if constexpr (requires { function->forward(std::forward<Arguments>(arguments)...); }) {
    return function->forward(std::forward<Arguments>(arguments)...);
  } else if constexpr (std::is_invocable_v<Function&, Arguments...>) {
    return std::invoke(function, std::forward<Arguments>(arguments)...);
  } else {
    return function.forward(std::forward<Arguments>(arguments)...);
  }
}

/// Copies the function for the replay, except a module passed by reference, which must outlive it.
template <typename Function>
auto hold(Function&& function) {
  if constexpr (std::is_lvalue_reference_v<Function> &&
                std::is_base_of_v<torch::nn::Module, std::remove_cvref_t<Function>>) {
    return &function;
  } else {
    return std::decay_t<Function>(std::forward<Function>(function));
  }
}

template <typename Function, typename... Arguments>
class BoundRegion final : public RegionFunction {
 public:
  BoundRegion(Function function, std::tuple<Arguments...> arguments)
      : function_(std::move(function)), arguments_(std::move(arguments)) {
    take_tensors(arguments_);
  }

  std::vector<at::Tensor> run() override { return std::exchange(first_run, nullptr)(function_); }

  std::vector<at::Tensor> replay(const std::vector<at::Tensor>& inputs) override {
    std::tuple<Arguments...> arguments = arguments_;
    put_tensors(arguments, inputs);
    try {
      auto result =
          std::apply([&](auto&... items) { return call(function_, items...); }, arguments);
      return take_tensors(result);
    } catch (const ReplayComplete&) {
      return {};
    }
  }

  [[nodiscard]] std::string name() const override { return c10::demangle(typeid(Function).name()); }

  std::function<std::vector<at::Tensor>(Function&)> first_run;

 private:
  Function function_;
  std::tuple<Arguments...> arguments_;
};

template <typename Function, typename... Arguments>
auto recompute(RegionOptions options, const std::vector<int>& offload_indices, bool offload_all,
               Function function, Arguments&&... arguments) {
  std::vector<at::Tensor> inputs;
  std::vector<int> argument_of_input;
  int position = 0;
  const auto collect = [&](const auto& argument) {
    visit_tensors(argument, [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
    argument_of_input.resize(inputs.size(), position++);
  };
  (collect(arguments), ...);
  options.offload = offload_all ? std::vector<bool>(inputs.size(), true)
                                : select_offloaded(argument_of_input, position, offload_indices);

  using Region = BoundRegion<Function, std::decay_t<Arguments>...>;
  const auto region = std::make_shared<Region>(
      std::move(function), std::tuple<std::decay_t<Arguments>...>(arguments...));
  std::optional<decltype(call(function, arguments...))> result;
  region->first_run = [&](Function& held) {
    result.emplace(call(held, arguments...));
    return take_tensors(*result);
  };
  const std::vector<at::Tensor> outputs = run_region(region, inputs, options);
  put_tensors(*result, outputs);
  return std::move(*result);
}

}  // namespace detail

/// Returns `function(arguments...)`, but keeps none of its activations: backward runs it again.
/// `function` is a callable or a module. Both it and the arguments are copied for that replay, so
/// what it captures by reference must live until backward.
template <typename Function, typename... Arguments>
auto recompute(const RecomputeOptions& options, Function&& function, Arguments&&... arguments) {
  return detail::recompute(
      {.use_reentrant = options.use_reentrant, .preserve_rng_state = options.preserve_rng_state},
      options.offload_indices, /*offload_all=*/false,
      detail::hold(std::forward<Function>(function)), std::forward<Arguments>(arguments)...);
}

/// recompute() with the default options.
template <typename Function, typename... Arguments>
  requires(!std::is_same_v<std::remove_cvref_t<Function>, RecomputeOptions>)
auto recompute(Function&& function, Arguments&&... arguments) {
  return recompute(RecomputeOptions(), std::forward<Function>(function),
                   std::forward<Arguments>(arguments)...);
}

/// Runs the layers in order, recomputed in chunks of `size / segments`. The last chunk takes the
/// rest and is not recomputed. `layers` is a Sequential, or a container of modules or callables.
template <typename Layers>
at::Tensor recompute_sequential(const RecomputeSequentialOptions& options, const Layers& layers,
                                at::Tensor input) {
  if constexpr (!std::ranges::range<const Layers>) {
    return recompute_sequential(options, *layers, std::move(input));
  } else {
    using Chunk = std::vector<std::ranges::range_value_t<const Layers>>;
    const Chunk all(layers.begin(), layers.end());
    const auto chunk = [&](std::size_t first, std::size_t end) {
      return [part = Chunk(all.begin() + first, all.begin() + end)](at::Tensor x) mutable {
        for (auto& layer : part) {
          x = detail::call(layer, x);
        }
        return x;
      };
    };
    std::size_t first = 0;
    for (const std::size_t end : detail::chunk_ends(all.size(), options.segments)) {
      input = recompute({.use_reentrant = options.use_reentrant,
                         .preserve_rng_state = options.preserve_rng_state},
                        chunk(std::exchange(first, end), end), input);
    }
    return chunk(first, all.size())(input);
  }
}

/// recompute() for a region that the ranks of `mp_group` run together. It is always reentrant.
template <typename Function, typename... Arguments>
auto recompute_hybrid(const RecomputeHybridOptions& options, Function&& function,
                      Arguments&&... arguments) {
  return detail::recompute(
      {.use_reentrant = true,
       .partition = options.partition ? std::optional(options.mp_group) : std::nullopt},
      {}, options.offload, detail::hold(std::forward<Function>(function)),
      std::forward<Arguments>(arguments)...);
}

/// Wraps `function` so that an enclosing region saves its results. It acts only under compile().
template <typename Function>
auto exclude_ops_in_recompute(Function&& function) {
  return [held = detail::hold(std::forward<Function>(function))](auto&&... arguments) mutable {
    const detail::ExcludedOps excluded;
    return detail::call(held, std::forward<decltype(arguments)>(arguments)...);
  };
}

}  // namespace refleet
