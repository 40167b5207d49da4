#include "train/update/dgc.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "backend/cpu/top_k.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kFewestCompressed = 16384;
constexpr float kDefaultSparsity = 0.999F;

struct CompressedWeight {
  const ParameterGroup* group;
  at::Tensor parameter;
  at::Tensor gradient;
  std::int64_t count;
};

bool is_compressed(const at::Tensor& parameter) {
  return parameter.scalar_type() == at::kFloat && parameter.numel() >= kFewestCompressed &&
         parameter.numel() <= std::numeric_limits<std::int32_t>::max();
}

/// Computes in float32, to send as many entries as Paddle's Fleet does.
std::int64_t count_to_send(std::int64_t numel, float sparsity) {
  const auto count = static_cast<std::int64_t>(static_cast<float>(numel) * (1 - sparsity));
  return std::clamp<std::int64_t>(count, 1, numel);
}

/// A position is sent as the low bytes of its int32, as few as the weight's size needs.
std::int64_t position_bytes(const at::Tensor& parameter) {
  static_assert(std::endian::native == std::endian::little);
  return (std::bit_width(static_cast<std::uint64_t>(parameter.numel() - 1)) + 7) / 8;
}

at::Tensor to_byte_rows(const at::Tensor& numbers) {
  return numbers.view(at::kByte).view({-1, 4});
}

at::Tensor from_byte_rows(const at::Tensor& rows, c10::ScalarType dtype) {
  const at::Tensor numbers = at::zeros({rows.size(0)}, rows.options().dtype(dtype));
  to_byte_rows(numbers).narrow(1, 0, rows.size(1)).copy_(rows);
  return numbers;
}

at::Tensor flat_zeros(const at::Tensor& parameter) {
  return at::zeros({parameter.numel()}, parameter.options());
}

float sparsity_at(const DgcConfigs& configs, std::int64_t update) {
  const std::int64_t stages = std::ssize(configs.sparsity);
  if (stages == 0) {
    return kDefaultSparsity;
  }
  const std::int64_t stage = (update - configs.rampup_begin_step) * stages / configs.rampup_step;
  return static_cast<float>(configs.sparsity[std::min(stage, stages - 1)]);
}

/// Returns the bytes to send: each entry's value, and then its position.
at::Tensor compress(const CompressedWeight& weight, const DgcState& state) {
  const ParameterGroup& group = *weight.group;
  const at::Tensor gradient =
      (group.weight_decay == 0 ? weight.gradient
                               : weight.gradient.add(weight.parameter, group.weight_decay))
          .reshape(-1);
  if (group.nesterov) {
    state.residual.add_(state.velocity.add_(gradient).mul_(group.momentum)).add_(gradient);
  } else {
    state.residual.add_(state.velocity.mul_(group.momentum).add_(gradient));
  }
  const at::Tensor positions = largest_positions(state.residual, weight.count);
  const at::Tensor indices = positions.to(at::kLong);
  const at::Tensor values = state.residual.index_select(0, indices);
  state.residual.index_fill_(0, indices, 0);
  // Masking stops the momentum of entries that were held back. If all are sent, none ever is.
  if (weight.count < weight.parameter.numel()) {
    state.velocity.index_fill_(0, indices, 0);
  }
  const std::int64_t width = position_bytes(weight.parameter);
  return at::cat({to_byte_rows(values), to_byte_rows(positions).narrow(1, 0, width)}, 1).view(-1);
}

void apply_messages(const std::vector<CompressedWeight>& weights, const at::Tensor& messages) {
  std::int64_t offset = 0;
  for (const CompressedWeight& weight : weights) {
    const at::Tensor sum = flat_zeros(weight.parameter);
    const std::int64_t entry_bytes = 4 + position_bytes(weight.parameter);
    // Rank by rank, so that every rank rounds alike.
    for (const at::Tensor& message : messages.unbind()) {
      const at::Tensor entries =
          message.narrow(0, offset, weight.count * entry_bytes).view({-1, entry_bytes});
      sum.index_add_(0, from_byte_rows(entries.slice(1, 4), at::kInt),
                     from_byte_rows(entries.slice(1, 0, 4), at::kFloat));
    }
    weight.parameter.add_(sum.view(weight.parameter.sizes()),
                          -weight.group->lr / static_cast<double>(messages.size(0)));
    offset += weight.count * entry_bytes;
  }
}

}  // namespace

void Dgc::update(std::int64_t update, const std::vector<ParameterGroup>& groups,
                 const Weights& weights, OptimizerAdapter& adapter, Reducer& reducer) {
  states_.resize(weights.all().size());
  std::vector<CompressedWeight> compressed;
  std::vector<at::Tensor> dense;
  std::vector<at::Tensor> messages;
  for (const auto& [group, index] : weights.with_gradients(groups)) {
    const at::Tensor& parameter = weights.all()[index].parameter;
    if (!is_compressed(parameter)) {
      dense.push_back(parameter.grad());
      continue;
    }
    DgcState& state = states_[index];
    if (!state.residual.defined()) {
      const at::Tensor velocity = adapter.take_velocity(parameter);
      state = {.velocity = velocity.defined() ? velocity.reshape(-1) : flat_zeros(parameter),
               .residual = flat_zeros(parameter)};
      // In DGC's form of Nesterov's rule, the velocity is SGD's times the momentum.
      if (group->nesterov) {
        state.velocity = state.velocity.mul(group->momentum);
      }
    }
    compressed.push_back(
        {.group = group,
         .parameter = parameter,
         .gradient = parameter.grad(),
         .count = count_to_send(parameter.numel(), sparsity_at(configs_, update))});
    messages.push_back(compress(compressed.back(), state));
  }
  reducer.sum(dense);
  for (const at::Tensor& gradient : dense) {
    gradient.div_(reducer.size());
  }
  if (!messages.empty()) {
    apply_messages(compressed, reducer.gather(at::cat(messages)));
  }

  const auto restore_gradients = c10::make_scope_exit([&] {
    for (const CompressedWeight& weight : compressed) {
      weight.parameter.mutable_grad() = weight.gradient;
    }
  });
  for (const CompressedWeight& weight : compressed) {
    weight.parameter.mutable_grad().reset();
  }
  adapter.step({});
}

void Dgc::list_state(StateFields& fields, const Weights& weights) {
  states_.resize(weights.all().size());
  for (std::size_t index = 0; const Weight& weight : weights.all()) {
    DgcState& state = states_[index++];
    const auto make = [&weight] { return flat_zeros(weight.updated()); };
    const bool has_velocity = fields.tensor("dgc.velocity." + weight.name, state.velocity, make);
    const bool has_residual = fields.tensor("dgc.residual." + weight.name, state.residual, make);
    fields.require(has_velocity == has_residual, "a weight's state is not whole");
  }
}

}  // namespace refleet::detail
