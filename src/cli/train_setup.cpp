#include "cli/train_setup.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/core/ivalue.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <filesystem>
#include <stdexcept>

#include "base/format.h"
#include "base/sizes.h"
#include "cli/text_io.h"
#include "comm/launch.h"
#include "train/state/state_file.h"

namespace refleet::cli {
namespace {

constexpr double kAdamRate = 3e-3;
constexpr double kLambRate = 2e-2;
constexpr double kSgdRate = 0.1;
constexpr double kLarsRate = 2;
constexpr double kMomentum = 0.9;
constexpr double kWeightDecay = 0.01;

c10::Device parse_device(const std::string& name) {
  try {
    return {name};
  } catch (const c10::Error&) {
    throw std::invalid_argument(
        format("'{}' is not a device; name one such as cpu, cuda or cuda:1", printable(name)));
  }
}

bool began_with_added_amp(const std::filesystem::path& state) {
  try {
    detail::StateReader reader(is_directory(state) ? state / "state.safetensors" : state);
    return reader.outline(0).toGenericDict().at("extra").toGenericDict().contains(kAmpKey);
  } catch (const std::exception&) {
    // load() will report the problem later, on every rank.
    return false;
  }
}

DistributedStrategy with_file(DistributedStrategy strategy, const TrainOptions& options) {
  if (options.strategy) {
    strategy.load_from_prototxt(*options.strategy);
  }
  return strategy;
}

}  // namespace

c10::Device choose_device(const std::optional<std::string>& name) {
  const std::optional<c10::Device> asked = name ? std::optional(parse_device(*name)) : std::nullopt;
  if (asked && asked->is_cpu()) {
    return c10::kCPU;
  }
  const c10::DeviceType type = at::getAccelerator().value_or(c10::kCPU);
  const int count = type == c10::kCPU ? 0 : at::accelerator::deviceCount();
  if (asked && (count == 0 || asked->type() != type || asked->index() >= count)) {
    const std::string kind = c10::DeviceTypeName(type, /*lower_case=*/true);
    const std::string found = type == c10::kCPU ? "this torch was built for the CPU alone"
                                                : format("torch finds {} of {}", count, kind);
    throw std::invalid_argument(format(
        "there is no device '{}': {}. Leave --device out, or name another", asked->str(), found));
  }
  if (count == 0) {
    return c10::kCPU;
  }
  const int index = asked && asked->has_index() ? asked->index() : detail::local_rank() % count;
  return {type, static_cast<c10::DeviceIndex>(index)};
}

ChosenStrategy choose_strategy(const TrainOptions& options, c10::Device device) {
  const DistributedStrategy asked = with_file({}, options);
  if (asked.amp || !(options.resume ? began_with_added_amp(*options.resume) : !device.is_cpu())) {
    return {.strategy = asked};
  }
  // A file that says `amp: false` turns it off again.
  const DistributedStrategy mixed =
      with_file({.amp = true, .amp_configs = {.dtype = c10::kBFloat16}}, options);
  return {.strategy = mixed, .adds_amp = mixed.amp};
}

Budget choose_budget(const TrainOptions& options, const DistributedStrategy& strategy,
                     bool has_short_rows) {
  const bool strategy_has_one =
      strategy.recompute && (detail::is_set(strategy.recompute_configs.memory_budget) ||
                             detail::is_set(strategy.recompute_configs.memory_limit) ||
                             !strategy.recompute_configs.checkpoints.empty());
  const char* usual = has_short_rows ? "min" : "50%";
  return options.memory_budget.value_or(strategy_has_one || options.memory_limit ? "none" : usual);
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::vector<at::Tensor>& parameters,
                                                        const DistributedStrategy& strategy,
                                                        const TrainOptions& options) {
  namespace optim = torch::optim;
  if (options.optimizer ? *options.optimizer == "sgd" : strategy.lars || strategy.dgc) {
    // LARS gives the full rate to the weights that it does not decay.
    const bool scales_all = strategy.lars && strategy.lars_configs.lars_weight_decay > 0 &&
                            strategy.lars_configs.exclude_from_weight_decay.empty();
    const double rate = options.learning_rate.value_or(scales_all ? kLarsRate : kSgdRate);
    return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(rate).momentum(kMomentum));
  }
  const double rate = options.learning_rate.value_or(strategy.lamb ? kLambRate : kAdamRate);
  return std::make_unique<optim::AdamW>(
      parameters,
      optim::AdamWOptions(rate).betas({0.9, 0.95}).weight_decay(strategy.lamb ? 0 : kWeightDecay));
}

}  // namespace refleet::cli
