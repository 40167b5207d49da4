#include "compile/program_training.h"

#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>

#include "base/format.h"
#include "compile/capture/capture.h"
#include "train/libtorch_adapter.h"
#include "train/memory/job_memory.h"
#include "train/optimizer_core.h"
#include "train/strategy/composition.h"
#include "train/strategy/strategy_text.h"

namespace refleet::detail {
namespace {

/// The user's function, with forward under the optimizer's autocast and with the loss scaled.
class TrainedFunction final : public StepFunction {
 public:
  TrainedFunction(StepFunction& function, OptimizerCore& optimizer)
      : function_(function), optimizer_(optimizer) {}

  at::Tensor forward(const std::vector<at::Tensor>& arguments) override {
    const std::shared_ptr<void> scope = optimizer_.enter_forward(nullptr);
    return function_.forward(arguments);
  }
  void backward(const at::Tensor& loss) override {
    const std::optional<LossScaler>& scaler = optimizer_.updater().scaler();
    function_.backward(scaler ? scaler->scaled(loss) : loss);
  }
  Returned finish() override { return function_.finish(); }
  void abandon() override { function_.abandon(); }

  [[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer) override {
    return function_.pack_saved_tensors(std::move(packer));
  }
  [[nodiscard]] bool has_post_accumulate_hooks(const at::Tensor& leaf) const override {
    return function_.has_post_accumulate_hooks(leaf);
  }
  void warn(const std::string& message) const override { function_.warn(message); }
  [[nodiscard]] bool is_interruption(const std::exception& error) const override {
    return function_.is_interruption(error);
  }
  [[nodiscard]] std::string location() const override { return function_.location(); }
  [[nodiscard]] std::string module() const override { return function_.module(); }
  [[nodiscard]] std::vector<at::Tensor> model_tensors() const override {
    return function_.model_tensors();
  }
  [[nodiscard]] std::string location_of(const std::exception& error) const override {
    return function_.location_of(error);
  }

 private:
  StepFunction& function_;
  OptimizerCore& optimizer_;
};

/// Takes the strategy's, if it has one.
void merge_budget(Budget& given, const Budget& of_strategy, const char* name) {
  const auto fields = [](const Budget& budget) {
    return std::tuple(rule_of(budget).kind, rule_of(budget).bytes, rule_of(budget).percent);
  };
  if (is_set(given) && is_set(of_strategy) && fields(given) != fields(of_strategy)) {
    throw std::invalid_argument(
        format("compile and recompute_configs have different {}s; give only one", name));
  }
  given = is_set(of_strategy) ? of_strategy : given;
}

/// What a run has fetched for the optimizer, by weight.
using StagedWeights = std::unordered_map<int, std::unique_ptr<StagedStorages>>;

}  // namespace

void require_unweighted(double weight) {
  if (weight != 1) {
    throw std::invalid_argument("a micro-batch's weight needs a step compiled with an optimizer");
  }
}

CompileOptions resolve_options(CompileOptions options) {
  if (torch::optim::Optimizer* plain = options.optimizer.plain) {
    require_no_optimizer_switch(options.strategy);
    options.optimizer.core = std::make_shared<OptimizerCore>(
        std::make_shared<LibTorchAdapter>(
            std::shared_ptr<torch::optim::Optimizer>(std::shared_ptr<void>(), plain), no_models()),
        options.strategy, Group(), std::nullopt);
  }
  if (const std::shared_ptr<OptimizerCore>& optimizer = options.optimizer.core) {
    const std::string given = to_prototxt(options.strategy);
    if (given != to_prototxt(DistributedStrategy()) &&
        given != to_prototxt(optimizer->composition().requested)) {
      throw std::invalid_argument(
          "compile was given a strategy that differs from its optimizer's; leave `strategy` out");
    }
    options.strategy = optimizer->composition().strategy;
  } else {
    require_no_optimizer_switch(options.strategy);
  }
  if (const RecomputeConfigs& configs = options.strategy.recompute_configs;
      options.strategy.recompute) {
    merge_budget(options.memory_budget, configs.memory_budget, "memory budget");
    merge_budget(options.memory_limit, configs.memory_limit, "memory limit");
    merge_budget(options.host_memory_limit, configs.host_memory_limit, "host memory limit");
    options.exact = options.exact && configs.exact;
  }
  require_one_bound(options.memory_budget, options.memory_limit);
  const RecomputeConfigs& configs = options.strategy.recompute_configs;
  const bool offloads = options.strategy.recompute && configs.enable_offload;
  if (is_set(options.host_memory_limit) && !is_set(options.memory_limit) && !offloads) {
    throw std::invalid_argument(
        "host_memory_limit bounds what a memory_limit or enable_offload moves to the host; give "
        "one of those, or leave it out");
  }
  return options;
}

Returned ProgramTraining::wrapped(const StepCall& call, StepFunction& function,
                                  const Action& action) const {
  StepCall extended = call;
  if (const std::optional<LossScaler>& scaler = optimizer_->updater().scaler()) {
    extended.state.push_back(scaler->tensor());
  }
  TrainedFunction trained(function, *optimizer_);
  return action(extended, trained);
}

Returned ProgramTraining::run(const StepCall& call, StepFunction& function, double weight,
                              const Action& action) const {
  if (!optimizer_) {
    require_unweighted(weight);
    return action(call, function);
  }
  if (is_evaluating()) {
    return wrapped(call, function, action);
  }
  optimizer_->begin(weight);
  Returned returned;
  try {
    returned = wrapped(call, function, action);
  } catch (...) {
    optimizer_->fail();
    optimizer_->partial_updates().throw_if_begun();
    throw;
  }
  optimizer_->end(returned.tensors.front());
  const auto clear = c10::make_scope_exit([this] { optimizer_->zero_grad(); });
  optimizer_->step({});
  return returned;
}

void ProgramTraining::prepare(const StepCall& call, StepFunction& function,
                              const Action& action) const {
  if (optimizer_) {
    if (!is_evaluating()) {
      optimizer_->begin(1);
    }
    std::ignore = wrapped(call, function, action);
  } else {
    action(call, function);
  }
}

std::string ProgramTraining::key() const {
  return optimizer_ ? format("{} weights, {}", optimizer_->weights().all().size(),
                             optimizer_->reduces_gradients())
                    : "";
}

std::vector<int> ProgramTraining::weights_of(std::span<const at::Tensor> inputs,
                                             bool updates_in_backward) const {
  std::vector<int> weights;
  if (optimizer_ && (updates_in_backward || optimizer_->accumulator() != nullptr)) {
    static_assert(Weights::kAbsent == kNone);
    for (const at::Tensor& input : inputs) {
      weights.push_back(optimizer_->weights().index_of(input));
    }
  }
  return weights;
}

std::vector<int> ProgramTraining::turns() const {
  const Accumulator* accumulator = optimizer_ ? optimizer_->accumulator() : nullptr;
  if (accumulator == nullptr || !accumulator->is_sharded()) {
    return {};
  }
  return c10::fmap(optimizer_->weights().indices(),
                   [&](int weight) { return accumulator->bucket_of(weight); });
}

void ProgramTraining::add_all_reduces(Schedule& schedule) const {
  if (!optimizer_ || !optimizer_->reduces_gradients() || schedule.empty() || is_evaluating()) {
    return;
  }
  std::size_t place = schedule.size() - 1;
  const Accumulator& accumulator = *optimizer_->accumulator();
  std::vector<std::size_t> last_gradient(accumulator.bucket_count());
  for (std::size_t step = 0; step < schedule.size(); ++step) {
    if (schedule[step].weight != kNone) {
      last_gradient[accumulator.bucket_of(schedule[step].weight)] = step;
      place = std::min(place, step);
    }
  }
  for (int bucket = 0; bucket < accumulator.bucket_count(); ++bucket) {
    place = std::max(place, last_gradient[bucket]);
    schedule[place].collectives.push_back({.bucket = bucket, .text = accumulator.describe(bucket)});
  }
}

GradientSink ProgramTraining::sink() const {
  OptimizerCore* optimizer = optimizer_.get();
  const auto staged = std::make_shared<StagedWeights>();
  // A weight that has nothing on the host gets no fetch.
  const auto staged_for = [staged](int weight) -> StagedStorages& {
    std::unique_ptr<StagedStorages>& own = (*staged)[weight];
    return own ? *own : *(own = std::make_unique<StagedStorages>(std::span<const c10::Storage>()));
  };
  // The accumulator opens only at the first gradient, so that until then a rank can capture again,
  // or refuse, without the other ranks noticing.
  return {
      .add =
          [=](int weight, const at::Tensor& gradient) {
            // Opening adds any `.grad` to the sums, which outdates those being fetched.
            if (!optimizer->accumulator()->is_open() && !optimizer->weights().gradients().empty()) {
              staged->clear();
            }
            optimizer->accumulator()->open();
            StagedStorages& sum = staged_for(weight);
            sum.use();
            optimizer->accumulator()->add(weight, gradient);
            sum.store();
          },
      .reduce =
          [=](int bucket) {
            optimizer->accumulator()->open();
            optimizer->accumulator()->reduce_through(bucket);
          },
      .update =
          [=](int weight, at::Tensor gradient) {
            optimizer->update_early(weight, std::move(gradient), staged_for(weight));
          },
      .transfer =
          [=](const Transfer& transfer) {
            // The store has started where the state was changed.
            if (transfer.kind == Transfer::Kind::kFetch) {
              (*staged)[transfer.weight] = optimizer->stage(transfer.weight);
            } else if (transfer.kind == Transfer::Kind::kRelease) {
              staged->erase(transfer.weight);
            }
          }};
}

std::string ProgramTraining::full_listing(const std::string& main) const {
  if (!optimizer_) {
    return main;
  }
  const std::string& start_up = optimizer_->start_up_program();
  return format("{}{}# update({})\n",
                start_up.empty() ? "" : format("# start-up\n{}# main\n", start_up), main,
                c10::Join(" > ", optimizer_->composition().applied));
}

}  // namespace refleet::detail
