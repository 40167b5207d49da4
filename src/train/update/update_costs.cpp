#include "train/update/update_costs.h"

#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <refleet/optimizers.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <tuple>

#include "backend/memory_meter.h"
#include "base/format.h"
#include "compile/cost/op_estimate.h"
#include "interop/tensor/generators.h"
#include "train/gradients/reducer.h"
#include "train/libtorch_adapter.h"

namespace refleet::detail {
namespace {

/// Large enough for optimizers that quantize the state of large weights only.
constexpr double kStandInElements = 8192;
/// Less is a count or a norm, which does not grow with the weight.
constexpr std::int64_t kLargestFixedBytes = 64;
constexpr int kTrialSteps = 3;
/// Putting a master in place compares and selects element by element, after the gradient's cast.
constexpr std::int64_t kMasterBytesPerElement = 15;

/// Different numbers for each `seed`, which no generator is asked for.
at::Tensor trial_numbers(c10::IntArrayRef sizes, const at::TensorOptions& options, int seed) {
  const at::Tensor places = at::arange(c10::multiply_integers(sizes), at::device(at::kCPU));
  return places.to(at::kFloat).mul(1 + (0.37 * seed)).sin().view(sizes).to(options);
}

/// All dimensions shrink alike, since some optimizers keep a matrix for each.
at::Tensor stand_in_for(const Weight& weight) {
  const auto numel = static_cast<double>(weight.parameter.numel());
  const auto dimensions = std::ranges::count_if(weight.sizes, [](auto size) { return size > 1; });
  c10::DimVector sizes = weight.sizes;
  for (std::int64_t& size : sizes) {
    if (size > 1 && numel > kStandInElements) {
      const double factor = std::pow(kStandInElements / numel, 1 / static_cast<double>(dimensions));
      size = std::max<std::int64_t>(std::llround(factor * static_cast<double>(size)), 2);
    }
  }
  return trial_numbers(sizes, weight.updated().options(), 0).requires_grad_();
}

class Trials {
 public:
  Trials(OptimizerAdapter& adapter, const Weights& weights, const DistributedStrategy& strategy)
      : adapter_(adapter), weights_(weights), strategy_(strategy), group_of_(weights.all().size()) {
    for (const ParameterGroup& group : adapter.groups()) {
      for (const at::Tensor& parameter : group.parameters) {
        if (const int index = weights.index_of(parameter); index != Weights::kAbsent) {
          group_of_[index] = groups_;
        }
      }
      ++groups_;
    }
  }

  WeightCost cost_of(int index) {
    const Weight& weight = weights_.all()[index];
    const std::tuple kind(group_of_[index], weight.updated().scalar_type(),
                          std::vector(weight.sizes.begin(), weight.sizes.end()));
    if (const auto known = costs_.find(kind); known != costs_.end()) {
      return known->second;
    }
    const Trial trial = start({index});
    const std::int64_t temporary_bytes = temporaries_of(trial);
    const double growth = static_cast<double>(weight.parameter.numel()) /
                          static_cast<double>(std::max<std::int64_t>(trial.weights[0].numel(), 1));
    const auto grown = [&](std::int64_t bytes) {
      return bytes > kLargestFixedBytes ? std::llround(growth * static_cast<double>(bytes)) : bytes;
    };
    WeightCost cost{.temporary_bytes = grown(temporary_bytes)};
    const std::vector<std::vector<at::Tensor>> states = trial.optimizer->state_of(trial.weights);
    for (const at::Tensor& tensor : states[0]) {
      if (tensor.device() == weight.device) {
        cost.state_bytes.push_back(grown(tensor.numel() * tensor.element_size()));
      }
    }
    return costs_[kind] = cost;
  }

  /// How many weights' temporaries an update of many holds at once: 0 stands for all.
  double temporaries_at_once(int index) {
    constexpr int kCopies = 8;
    const auto alone = static_cast<double>(temporaries_of(start({index})));
    const auto together = static_cast<double>(temporaries_of(start(std::vector(kCopies, index))));
    return 2 * together > kCopies * alone ? 0 : together / std::max(alone, 1.0);
  }

  /// Whether updating the weights in turn, the last first, gives all that updating them together
  /// does.
  bool is_separable(const std::vector<int>& chosen) {
    const Trial together = start(chosen);
    const Trial apart = start(chosen);
    for (int step = 0; step < kTrialSteps; ++step) {
      take_step(together, step, 0, chosen.size());
      for (std::size_t at = chosen.size(); at-- > 0;) {
        take_step(apart, step, at, at + 1);
      }
    }
    const auto are_equal = [](const auto& left, const auto& right) {
      return std::ranges::equal(left, right, [](const at::Tensor& one, const at::Tensor& other) {
        return one.cpu().equal(other.cpu());
      });
    };
    return are_equal(together.weights, apart.weights) &&
           std::ranges::equal(together.optimizer->state_of(together.weights),
                              apart.optimizer->state_of(apart.weights), are_equal) &&
           together.optimizer->shared_state() == apart.optimizer->shared_state();
  }

  /// As `weight.data = ...` does. The new memory would not be where the limit has put the old.
  bool replaces_memory(int index) {
    const Trial trial = start({index});
    const at::Tensor before = trial.weights[0].variable_data();
    take_step(trial, 0, 0, 1);
    return !weights_.all()[index].master.defined() && !trial.weights[0].is_alias_of(before);
  }

  bool replaces_state(int index) {
    const Trial trial = start({index});
    take_step(trial, 0, 0, 1);
    const std::vector<at::Tensor> before = trial.optimizer->state_of(trial.weights)[0];
    take_step(trial, 1, 0, 1);
    return !std::ranges::equal(
        before, trial.optimizer->state_of(trial.weights)[0],
        [](const at::Tensor& old, const at::Tensor& now) { return old.is_alias_of(now); });
  }

 private:
  struct Trial {
    std::vector<at::Tensor> weights;
    std::shared_ptr<OptimizerAdapter> optimizer;
  };

  Trial start(const std::vector<int>& chosen) {
    Trial trial;
    std::vector<std::vector<at::Tensor>> by_group(groups_);
    for (const int index : chosen) {
      trial.weights.push_back(stand_in_for(weights_.all()[index]));
      by_group[group_of_[index]].push_back(trial.weights.back());
    }
    if (strategy_.lars || strategy_.lamb) {
      std::shared_ptr<torch::optim::Optimizer> rule = std::make_shared<Lamb>(trial.weights);
      rule = strategy_.lars ? std::make_shared<Lars>(trial.weights, 1) : rule;
      trial.optimizer = std::make_shared<LibTorchAdapter>(rule, no_models());
    } else {
      trial.optimizer = adapter_.copy_for(by_group);
    }
    return trial;
  }

  static void set_gradients(const Trial& trial, int step, std::size_t first, std::size_t end) {
    for (std::size_t at = 0; at < trial.weights.size(); ++at) {
      const at::Tensor& weight = trial.weights[at];
      const int seed = 1 + step + (kTrialSteps * static_cast<int>(at));
      weight.mutable_grad() = at >= first && at < end
                                  ? trial_numbers(weight.sizes(), weight.options(), seed).mul(seed)
                                  : at::Tensor();
    }
  }

  static void take_step(const Trial& trial, int step, std::size_t first, std::size_t end) {
    set_gradients(trial, step, first, end);
    trial.optimizer->step_without_hooks();
  }

  /// Of the second step, since the first makes the state.
  static std::int64_t temporaries_of(const Trial& trial) {
    take_step(trial, 0, 0, trial.weights.size());
    set_gradients(trial, 1, 0, trial.weights.size());
    const auto meter = MemoryMeter::start(trial.weights[0].device(), kUnlimitedBytes);
    trial.optimizer->step_without_hooks();
    return meter->take_recent_peak();
  }

  OptimizerAdapter& adapter_;
  const Weights& weights_;
  const DistributedStrategy& strategy_;
  int groups_ = 0;
  std::vector<int> group_of_;
  std::map<std::tuple<int, c10::ScalarType, std::vector<std::int64_t>>, WeightCost> costs_;
};

UpdateCosts guess_costs(const Weights& weights, std::string obstacle) {
  UpdateCosts costs{.obstacle = std::move(obstacle), .is_guess = true};
  for (const Weight& weight : weights.all()) {
    const std::int64_t bytes = weight.parameter.numel() * weight.updated().element_size();
    costs.weights.push_back({.state_bytes = {bytes, bytes}, .temporary_bytes = bytes});
    costs.whole_temporary_bytes += bytes;
  }
  return costs;
}

UpdateCosts try_optimizer(OptimizerAdapter& adapter, const Weights& weights,
                          const DistributedStrategy& strategy) {
  Trials trials(adapter, weights, strategy);
  UpdateCosts costs;
  int largest = 0;
  for (const int index : weights.indices()) {
    costs.weights.push_back(trials.cost_of(index));
    costs.whole_temporary_bytes += costs.weights.back().temporary_bytes;
    largest = weights.all()[index].parameter.numel() > weights.all()[largest].parameter.numel()
                  ? index
                  : largest;
  }
  if (const double at_once = trials.temporaries_at_once(largest); at_once > 0) {
    costs.whole_temporary_bytes = std::min<std::int64_t>(
        costs.whole_temporary_bytes,
        std::llround(at_once * static_cast<double>(costs.weights[largest].temporary_bytes)));
  }
  costs.replaces_state = trials.replaces_state(largest);
  if (!trials.is_separable({0, largest, largest, static_cast<int>(weights.all().size()) - 1})) {
    costs.obstacle = format("{} does not treat weights one by one", adapter.optimizer_name());
  } else if (trials.replaces_memory(largest)) {
    costs.obstacle = format("{} gives each weight new memory, and does not write it in place",
                            adapter.optimizer_name());
  }
  return costs;
}

/// Scales what grows with the weight down to the elements that this rank updates.
void keep_own_share(WeightCost& cost, std::int64_t own_elements, std::int64_t elements) {
  const double share =
      static_cast<double>(own_elements) / static_cast<double>(std::max<std::int64_t>(elements, 1));
  for (std::int64_t& bytes : cost.state_bytes) {
    if (bytes >= elements || own_elements == 0) {
      bytes = std::llround(share * static_cast<double>(bytes));
    }
  }
  std::erase(cost.state_bytes, 0);
  cost.temporary_bytes = std::llround(share * static_cast<double>(cost.temporary_bytes));
}

}  // namespace

UpdateCosts measure_update_costs(OptimizerAdapter& adapter, const Weights& weights,
                                 const DistributedStrategy& strategy) {
  if (weights.all().empty()) {
    return {};
  }
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  const c10::Device device = weights.all().front().device;
  const auto restore = c10::make_scope_exit([device, on_host = copy_of(default_generator(at::kCPU)),
                                             on_device = copy_of(default_generator(device))] {
    assign_state(default_generator(at::kCPU), on_host);
    assign_state(default_generator(device), on_device);
  });
  UpdateCosts costs;
  try {
    costs = strategy.dgc ? guess_costs(weights, "dgc sends all weights' updates together")
                         : try_optimizer(adapter, weights, strategy);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    if (adapter.is_interruption(error)) {
      throw;
    }
    const std::string_view cause = error.what();
    costs =
        guess_costs(weights, format("a copy of {} cannot be tried on small weights ({})",
                                    adapter.optimizer_name(), cause.substr(0, cause.find('\n'))));
  }
  std::int64_t most_for_master = 0;
  for (const int index : weights.indices()) {
    const Weight& weight = weights.all()[index];
    WeightCost& cost = costs.weights[index];
    const std::int64_t own_elements = weights.own_values(index).numel();
    if (weights.owners().degree() > 1) {
      keep_own_share(cost, own_elements, weight.parameter.numel());
    }
    std::int64_t touched = cost.block_bytes = own_elements * weight.updated().element_size();
    for (const std::int64_t bytes : cost.state_bytes) {
      touched += bytes;
      cost.block_bytes = std::max(cost.block_bytes, bytes);
    }
    if (weight.master.defined()) {
      const std::int64_t for_master = kMasterBytesPerElement * weight.master.numel();
      cost.temporary_bytes = std::max(
          cost.temporary_bytes + static_cast<std::int64_t>(weight.master.nbytes()), for_master);
      most_for_master = std::max(most_for_master, for_master);
    }
    cost.seconds = estimated_copy_seconds(2 * (touched + cost.temporary_bytes), device);
  }
  if (weights.owners().degree() > 1) {
    costs.exchange_bytes = Reducer::kBroadcastBufferBytes;
    costs.whole_temporary_bytes =
        std::min(costs.whole_temporary_bytes,
                 std::transform_reduce(costs.weights.begin(), costs.weights.end(), std::int64_t{0},
                                       std::plus(), std::mem_fn(&WeightCost::temporary_bytes)));
  }
  costs.whole_temporary_bytes = std::max(costs.whole_temporary_bytes, most_for_master);
  return costs;
}

}  // namespace refleet::detail
