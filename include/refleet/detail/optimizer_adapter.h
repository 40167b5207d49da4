// How the library reaches the user's optimizer and model, whether those are LibTorch's or Python's.
// Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/front_end.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace refleet::detail {

/// A parameter group, with the SGD and Adam settings that LARS, LAMB and DGC use in its place. They
/// stay zero for other optimizers.
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  /// The name of a setting that is on and that those three cannot follow, such as "amsgrad".
  std::string unusual_setting;
};

struct NamedTensor {
  /// Whether the tensor belongs to a normalisation layer.
  [[nodiscard]] bool in_norm() const { return module_class.find("Norm") != std::string::npos; }

  std::string name;
  at::Tensor tensor;
  /// The class of the module that holds the tensor, such as "LayerNorm". Empty if there is none.
  std::string module_class{};
};

class OptimizerAdapter : public FrontEnd {
 public:
  enum class Kind : std::uint8_t { kSgd, kAdam, kSparseAdam, kLbfgs, kOther };
  /// Computes the loss and its gradients.
  using Closure = std::function<at::Tensor()>;

  [[nodiscard]] virtual Kind kind() const = 0;
  [[nodiscard]] virtual std::string optimizer_name() const = 0;
  [[nodiscard]] virtual std::vector<ParameterGroup> groups() = 0;
  /// Only L-BFGS is given a closure.
  virtual void step(const Closure& closure) = 0;
  /// Runs `update` in place of the optimizer's own step, between that optimizer's step hooks.
  virtual void step_by(const std::function<void()>& update) { update(); }
  /// The optimizer's own step, with none of its hooks.
  virtual void step_without_hooks() { step({}); }
  [[nodiscard]] virtual bool has_step_hooks() const { return false; }
  /// For each of the parameters, the tensors that the optimizer keeps for it.
  [[nodiscard]] virtual std::vector<std::vector<at::Tensor>> state_of(
      const std::vector<at::Tensor>& parameters) const = 0;
  /// A new optimizer with the same settings and no state, for other parameters, which are listed by
  /// group. Empty groups are left out. Throws if the optimizer cannot be copied.
  [[nodiscard]] virtual std::shared_ptr<OptimizerAdapter> copy_for(
      const std::vector<std::vector<at::Tensor>>& parameters) = 0;
  /// As text, the numbers that the optimizer keeps for all weights together, such as a step count.
  [[nodiscard]] virtual std::string shared_state() const { return {}; }
  /// Whether each element's update depends on that element alone, so that a weight can be cut up.
  [[nodiscard]] virtual bool is_elementwise() const = 0;
  virtual void drop_state(const at::Tensor& parameter) = 0;
  /// Removes SGD's velocity for the parameter, and returns it if there was one.
  virtual at::Tensor take_velocity(const at::Tensor& parameter) = 0;

  /// The model's tensors, in its own order. Empty if there is no model.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;

  [[nodiscard]] std::vector<at::Tensor> model_tensors() const override {
    std::vector<at::Tensor> tensors;
    for (const std::vector<NamedTensor>& list : {parameters(), buffers()}) {
      for (const NamedTensor& named : list) {
        tensors.push_back(named.tensor);
      }
    }
    return tensors;
  }

  /// Whether FSDP2 has sharded all the optimizer's parameters over the ranks, and so reduces their
  /// gradients itself.
  [[nodiscard]] virtual bool is_fully_sharded() const { return false; }
  /// Has FSDP2 shard the model, and gives the optimizer the new parameters. With `half`, forward
  /// gets the weights in that dtype.
  virtual void fully_shard(int /*degree*/, std::optional<c10::ScalarType> /*half*/) {}
  /// Throws std::invalid_argument if that would fail. `casts` says that there is a `half`.
  virtual void require_fully_shardable(int degree, bool casts) const = 0;
  virtual void forget_failed_backward() {}
  /// Makes `.grad` safe to use on the current stream, since FSDP2 may be told not to.
  virtual void wait_for_reduction() const {}
  /// Throws std::runtime_error if FSDP2 holds gradients that have not reached `.grad`.
  virtual void require_reduced() const {}
  /// Frees the weights that FSDP2 has left gathered.
  virtual void reshard() {}
  /// The value of a small result that all ranks have computed from their sharded gradients.
  [[nodiscard]] virtual at::Tensor whole(const at::Tensor& result) const { return result; }

  /// Whether eager forwards recompute the strategy's `checkpoints`.
  [[nodiscard]] virtual bool has_eager_checkpoints() const = 0;
};

}  // namespace refleet::detail
