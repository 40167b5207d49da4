#include "train/gradients/accumulator.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>
#include <utility>

#include "base/format.h"

namespace refleet::detail {

void Accumulator::take(int weight) {
  const at::Tensor gradient = std::move(weights_.all()[weight].parameter.mutable_grad());
  if (gradient.defined()) {
    add(weight, gradient);
  }
}

std::vector<std::uint8_t> unite_flags(Reducer& reducer, std::vector<std::uint8_t> flags) {
  const at::Tensor all = reducer.gather(at::tensor(flags, at::kByte)).cpu();
  for (int rank = 0; rank < reducer.size(); ++rank) {
    const std::span others(all.const_data_ptr<std::uint8_t>() + (rank * flags.size()),
                           flags.size());
    if ((others.back() & kFailed) != 0) {
      throw std::runtime_error(format(
          "backward failed on rank {}, so every rank has dropped this update's gradients", rank));
    }
    std::ranges::transform(flags, others, flags.begin(), std::bit_or());
  }
  return flags;
}

void require_same_rates(const Reducer& reducer, double hashes, double squared_hashes) {
  if (!reducer.were_equal(hashes, squared_hashes)) {
    throw std::runtime_error(
        "the ranks have different learning rates, so their weights would drift apart. Step the "
        "scheduler after every update on every rank, also after flush(), and give it the same "
        "numbers");
  }
}

double divisor_for(const AccumulatorSettings& settings, double total_weight, int ranks) {
  const double divisor = settings.averages_micro_batches && total_weight > 0 ? total_weight : ranks;
  return divisor / (settings.averages_ranks ? 1 : ranks);
}

void scale(const at::Tensor& tensor, double factor) {
  if (factor != 1) {
    tensor.mul_(factor);
  }
}

void assign_times(at::Tensor& target, const at::Tensor& gradient, double factor) {
  if (factor != 1 && gradient.scalar_type() == target.scalar_type()) {
    // The overload for a number would compute a temporary, and copy that.
    at::mul_outf(gradient, at::native::wrapped_scalar_tensor(factor), target);
  } else {
    scale(target.copy_(gradient), factor);
  }
}

}  // namespace refleet::detail
