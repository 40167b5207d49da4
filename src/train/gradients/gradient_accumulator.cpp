#include "train/gradients/gradient_accumulator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "interop/dispatch/op_mode.h"

namespace refleet::detail {
namespace {

/// ATen fuses the multiply and the add only for some layouts. With one layout, all round alike.
at::Tensor laid_out_like(const at::Tensor& gradient, const at::Tensor& sum) {
  const bool same =
      gradient.scalar_type() == sum.scalar_type() && gradient.strides() == sum.strides();
  return same ? gradient : at::empty_like(sum).copy_(gradient);
}

}  // namespace

GradientAccumulator::GradientAccumulator(const Weights& weights, Reducer& reducer,
                                         const AccumulatorSettings& settings)
    : Accumulator(weights),
      reducer_(reducer),
      settings_(settings),
      buckets_(weights, settings.bucket_sizes, settings.merges),
      halves_(buckets_.all().size()),
      states_(weights.all().size(), State::kEmpty),
      late_(weights.all().size()) {
  if (settings.keeps_sparse) {
    sparse_rows_.emplace(weights);
  }
}

std::string GradientAccumulator::describe(int bucket) const {
  const Bucket& own = buckets_.all()[bucket];
  const bool in_half = settings_.sends_half && own.dtype == at::kFloat;
  const TensorMeta sent{.dtype = in_half ? at::kHalf : own.dtype, .sizes = {own.numel}};
  return format("refleet::all_reduce(bucket {}: {})  # {} to {}{}", bucket, sent.type_name(),
                weights().all()[own.members.front()].name, weights().all()[own.members.back()].name,
                settings_.merges ? ", once per accumulation cycle" : "");
}

Accumulator::Footprint GradientAccumulator::footprint(int weight) const {
  const Bucket& bucket = buckets_.all()[buckets_.bucket_of(weight)];
  const std::size_t half =
      settings_.sends_half && bucket.dtype == at::kFloat ? sizeof(at::Half) : 0;
  return {.bytes = weights().all()[weight].parameter.numel() *
                   static_cast<std::int64_t>(c10::elementSize(bucket.dtype) + half),
          .is_allocated = bucket.flat.defined(),
          .is_on_host = bucket.is_on_host};
}

void GradientAccumulator::free() {
  buckets_.free();
  is_allocated_ = false;
}

void GradientAccumulator::allocate() {
  if (weights().all().empty() || is_allocated_) {
    return;
  }
  buckets_.allocate(weights().all().front().device);
  for (std::size_t index = 0; index < halves_.size(); ++index) {
    const Bucket& bucket = buckets_.all()[index];
    if (settings_.sends_half && bucket.dtype == at::kFloat && !halves_[index].defined()) {
      halves_[index] = at::empty_like(bucket.flat, at::dtype(at::kHalf));
    }
  }
  is_allocated_ = true;
}

void GradientAccumulator::open() {
  if (is_open_) {
    return;
  }
  const KernelScope kernels;
  allocate();
  sync_ = batch().sync;
  const int ranks = sync_ == GradientSync::kLocal ? 1 : reducer_.size();
  const double own = total_weight_ + batch().weight;
  if (batch().is_last && ranks > 1) {
    handshake_ = reducer_.start_handshake(
        Reducer::Purpose::kGradients,
        {own, batch().lr_hash, batch().lr_hash * batch().lr_hash, batch().flushes ? 0.0 : 1.0});
  } else if (batch().is_last) {
    handshake_ = [own] { return Reducer::Numbers{own}; };
  }
  is_open_ = true;
  has_partial_sums_ = peers_wait_ = false;
  const int copies = batch().follows_result && !settings_.averages_ranks ? ranks : 1;
  for (int index = 0; const Weight& weight : weights().all()) {
    if (const at::Tensor earlier = std::move(weight.parameter.mutable_grad()); earlier.defined()) {
      add_times(index, earlier, batch().weight * batch().loss_scale / copies);
    }
    ++index;
  }
}

/// Deferred until a gradient needs it, so that a rank which is ahead can go on with backward.
void GradientAccumulator::finish_handshake() {
  if (!handshake_) {
    return;
  }
  const int ranks = sync_ == GradientSync::kLocal ? 1 : reducer_.size();
  // If the handshake throws, the cycle's sums must be discarded.
  const bool had_partial_sums = std::exchange(has_partial_sums_, true);
  const auto [total, hashes, squared_hashes, with_batches] = std::exchange(handshake_, nullptr)();
  if (total > 0) {
    require_same_rates(reducer_, hashes, squared_hashes);
  }
  has_partial_sums_ = had_partial_sums;
  set_news({.any_has_batches = with_batches > 0});
  sync_ = total == 0 ? GradientSync::kLocal : sync_;
  multiplier_ =
      (sync_ == GradientSync::kDeferred ? ranks : 1) / divisor_for(settings_, total, ranks);
  peers_wait_ = sync_ != GradientSync::kLocal;
}

void GradientAccumulator::add(int weight, const at::Tensor& gradient) {
  const KernelScope kernels;
  add_times(weight, gradient, batch().weight);
}

void GradientAccumulator::add_times(int weight, const at::Tensor& gradient, double factor) {
  // Skip rather than multiply, since a mean loss over no tokens has NaN gradients.
  if (factor == 0) {
    return;
  }
  finish_handshake();
  has_partial_sums_ = true;
  if (sparse_rows_) {
    sparse_rows_->add(weight, gradient);
  }
  const at::Tensor dense = gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
  at::Tensor sum = buckets_.sum_of(weight);
  writers_.add_current(sum.device());
  State& state = states_[weight];
  if (buckets_.bucket_of(weight) < started_buckets_) {
    at::Tensor& late = late_[weight];
    late = (late.defined() ? late : at::zeros_like(sum)).add_(dense, factor * multiplier_);
  } else if (state == State::kEmpty) {
    assign_times(sum, dense, batch().is_last ? factor * multiplier_ : factor);
    state = batch().is_last ? State::kScaled : State::kSummed;
  } else {
    sum.add_(laid_out_like(dense, sum), state == State::kScaled ? factor * multiplier_ : factor);
    if (batch().is_last) {
      apply_multiplier(weight);
    }
  }
}

void GradientAccumulator::apply_multiplier(int weight) {
  if (states_[weight] == State::kSummed) {
    scale(buckets_.sum_of(weight), multiplier_);
    states_[weight] = State::kScaled;
  }
}

void GradientAccumulator::reduce_through(int bucket) {
  const KernelScope kernels;
  finish_handshake();
  while (batch().is_last && sync_ == GradientSync::kAllReduce && started_buckets_ <= bucket) {
    start_reducing(started_buckets_);
    ++started_buckets_;
  }
}

void GradientAccumulator::start_reducing(int bucket) {
  const Bucket& own = buckets_.all()[bucket];
  writers_.join(weights().all().front().device);
  for (const int member : own.members) {
    apply_multiplier(member);
    if (states_[member] == State::kEmpty) {
      buckets_.sum_of(member).zero_();
    }
  }
  if (own.numel > 0) {
    const at::Tensor& half = halves_[bucket];
    waits_.push_back(reducer_.start_sum(half.defined() ? half.copy_(own.flat) : own.flat));
  }
}

/// Finishes the cycle's all-reduces. Returns, by weight, each GradientFlag that any rank has set.
std::vector<std::uint8_t> GradientAccumulator::finish_reduction(bool failed) {
  peers_wait_ = false;
  reduce_through(static_cast<int>(buckets_.all().size()) - 1);
  for (const Wait& wait : std::exchange(waits_, {})) {
    wait();
  }
  std::vector<std::uint8_t> flags;
  flags.reserve(states_.size() + 1);
  for (std::size_t index = 0; index < states_.size(); ++index) {
    flags.push_back(late_[index].defined() ? kUsed | kLate
                                           : (states_[index] == State::kEmpty ? 0 : kUsed));
  }
  flags.push_back((failed ? kFailed : 0) | (batch().has_grad_scaler ? kGradScaler : 0));
  if (sync_ == GradientSync::kLocal) {
    return flags;
  }
  flags = unite_flags(reducer_, std::move(flags));
  set_news({.any_has_batches = news().any_has_batches,
            .any_has_grad_scaler = (flags.back() & kGradScaler) != 0});
  return flags;
}

void GradientAccumulator::reduce_late(const std::vector<std::uint8_t>& flags) {
  std::vector<at::Tensor> sums;
  std::vector<at::Tensor> late;
  for (int index = 0; index < std::ssize(late_); ++index) {
    if ((flags[index] & kLate) != 0) {
      sums.push_back(buckets_.sum_of(index));
      late.push_back(late_[index].defined() ? late_[index] : at::zeros_like(sums.back()));
    }
  }
  reducer_.sum(late, settings_.sends_half);
  for (std::size_t index = 0; index < sums.size(); ++index) {
    sums[index].add_(late[index]);
  }
}

void GradientAccumulator::write_gradients(const std::vector<std::uint8_t>& flags) {
  for (int index = 0; index < std::ssize(states_); ++index) {
    if ((flags[index] & kUsed) == 0) {
      continue;
    }
    const Weight& weight = weights().all()[index];
    const at::Tensor sum = buckets_.sum_of(index);
    apply_multiplier(index);
    if (states_[index] == State::kEmpty && sync_ != GradientSync::kAllReduce) {
      sum.zero_();
    }
    scale(sum, 1 / batch().loss_scale);
    const at::Tensor gradient =
        weight.master.defined() ? sum : buckets_.cast_in_place(index, weight.grad_dtype);
    weight.parameter.mutable_grad() =
        sparse_rows_ ? sparse_rows_->select(index, gradient) : gradient;
  }
}

void GradientAccumulator::finish() {
  open();
  for (int index = 0; index < std::ssize(states_); ++index) {
    take(index);
  }
  total_weight_ += batch().weight;
  if (batch().is_last) {
    const KernelScope kernels;
    finish_handshake();
    has_partial_sums_ = true;
    const std::vector<std::uint8_t> flags = finish_reduction(/*failed=*/false);
    for (int bucket = 0; bucket < started_buckets_; ++bucket) {
      if (halves_[bucket].defined()) {
        buckets_.all()[bucket].flat.copy_(halves_[bucket]);
      }
    }
    reduce_late(flags);
    if (sparse_rows_ && sync_ != GradientSync::kLocal) {
      sparse_rows_->unite(reducer_);
    }
    write_gradients(flags);
    clear();
  }
  is_open_ = false;
}

bool GradientAccumulator::abandon() noexcept {
  if (!std::exchange(is_open_, false)) {
    return false;
  }
  for (const Weight& weight : weights().all()) {
    weight.parameter.mutable_grad().reset();
  }
  try {
    const KernelScope kernels;
    finish_handshake();
    if (peers_wait_) {
      has_partial_sums_ = true;
      finish_reduction(/*failed=*/true);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller has the first cause
  }
  if (has_partial_sums_) {
    clear();
  }
  return has_partial_sums_;
}

void GradientAccumulator::clear() {
  std::ranges::fill(states_, State::kEmpty);
  std::ranges::fill(late_, at::Tensor());
  if (sparse_rows_) {
    sparse_rows_->clear();
  }
  is_allocated_ = false;
  total_weight_ = 0;
  started_buckets_ = 0;
  waits_.clear();
}

void GradientAccumulator::list_state(StateFields& fields, bool /*is_mid_cycle*/) {
  const auto sums = std::make_shared<std::vector<at::Tensor>>(states_.size());
  for (int index = 0; const Weight& weight : weights().all()) {
    const c10::ScalarType dtype = buckets_.all()[buckets_.bucket_of(index)].dtype;
    at::Tensor& sum = (*sums)[index];
    sum = states_[index] == State::kEmpty ? at::Tensor() : buckets_.sum_of(index);
    fields.tensor("window.sum." + weight.name, sum,
                  [&weight, dtype] { return at::empty(weight.sizes, dtype); });
    ++index;
  }
  fields.after_loading([this, sums] {
    clear();
    for (int index = 0; index < std::ssize(states_); ++index) {
      if (const at::Tensor sum = std::move((*sums)[index]); sum.defined()) {
        allocate();
        buckets_.sum_of(index).copy_(sum);
        states_[index] = State::kSummed;
        if (sparse_rows_) {
          sparse_rows_->add_nonzero(index, buckets_.sum_of(index));
        }
      }
    }
  });
  if (sparse_rows_) {
    sparse_rows_->list_state(fields);
  }
  fields.real("window.total_weight", total_weight_);
}

}  // namespace refleet::detail
