#include "train/gradients/sharded_accumulator.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

ShardedAccumulator::ShardedAccumulator(const Weights& weights, Reducer& reducer,
                                       const AccumulatorSettings& settings, const Host& host)
    : Accumulator(weights),
      reducer_(reducer),
      settings_(settings),
      warn_(host.warn),
      sums_(weights.all().size()) {
  if (host.ranks) {
    scatter_.emplace(weights, reducer, settings, host.ranks, host.model_order);
    plain_hooks_.emplace(
        weights, *this, [this](bool sends_now) { begin_plain_backward(sends_now); },
        host.after_plain_backward);
  }
}

int ShardedAccumulator::bucket_of(int weight) const {
  return scatter_ ? scatter_->turn_of(weight) : 0;
}

std::string ShardedAccumulator::describe(int bucket) const {
  const Weight& weight = weights().all()[scatter_ ? scatter_->weight_at(bucket) : 0];
  const TensorMeta sent{.dtype = sum_dtype_of(weight, settings_.merges), .sizes = weight.sizes};
  return format("refleet::reduce_scatter({}: {})", weight.name, sent.type_name());
}

Accumulator::Footprint ShardedAccumulator::footprint(int weight) const {
  return scatter_ ? scatter_->footprint(weight) : Footprint();
}

void ShardedAccumulator::allocate() {
  if (scatter_) {
    scatter_->allocate();
  }
}

void ShardedAccumulator::watch(const std::vector<ParameterGroup>& groups) {
  if (!plain_hooks_) {
    return;
  }
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      plain_hooks_->watch(parameter);
    }
  }
}

bool ShardedAccumulator::is_reduced(const at::Tensor& gradient) const {
  return scatter_ ? is_sharded_gradient(gradient) : gradient.defined();
}

double ShardedAccumulator::plain_factor() const {
  return settings_.averages_ranks ? 1.0 / reducer_.size() : 1;
}

unsigned ShardedAccumulator::news_of_gradients() const {
  unsigned news = 0;
  for (const Weight& weight : weights().all()) {
    const at::Tensor& gradient = weight.parameter.grad();
    news |= is_reduced(gradient) ? kHasReduced : 0;
    if (!scatter_ || !is_sharded_gradient(gradient)) {
      continue;
    }
    if (gradient_part(gradient).ranks.lock().get() != &scatter_->ranks()) {
      throw std::runtime_error(
          format("another optimizer has sharded the gradient of '{}'; under stage 2, give each "
                 "weight to only one, and clear the gradients before you replace an optimizer",
                 weight.name));
    }
    news |= plain_.count > 0 && gradient_part(gradient).is_changed ? kChanged : 0;
  }
  return news | (news == 0 ? kLacksReduced : 0);
}

Reducer::Numbers ShardedAccumulator::handshake(const Reducer::Numbers& numbers, unsigned news) {
  const Reducer::Numbers sums = reducer_.handshake(Reducer::Purpose::kGradients, numbers, news);
  news_of_all_ = reducer_.flags_of_all();
  const auto has_both = [&](unsigned both) { return (news_of_all_ & both) == both; };
  const auto refuse = [&](const char* problem) {
    drop_gradients();
    plain_ = {};
    throw std::runtime_error(format(
        "each rank holds a shard of all ranks' gradients, which were dropped because {}", problem));
  };
  plain_.is_uneven = plain_.is_uneven || has_both(kPlainBackward | kMicroBatch);
  plain_.is_changed = plain_.is_changed || has_both(kChanged);
  if (has_both(kHasReduced | kLacksReduced)) {
    refuse("only some ranks have cleared them. Call zero_grad() at the same points on every rank");
  }
  if (plain_.is_uneven && plain_.is_changed) {
    refuse(
        "the ranks have run different numbers of backward passes, and some have then changed "
        "`.grad`. Use the optimizer's max_grad_norm and the strategy's amp");
  }
  if (has_both(kGoesOn | kEndsCycle)) {
    throw std::runtime_error(
        "the ranks are out of step: they are at different micro-batches of an update");
  }
  return sums;
}

void ShardedAccumulator::collect(std::vector<at::Tensor>& sums, double factor) const {
  const c10::NoGradGuard no_grad;
  for (std::size_t index = 0; index < sums.size(); ++index) {
    at::Tensor& gradient = weights().all()[index].parameter.mutable_grad();
    if (is_reduced(gradient)) {
      const at::Tensor reduced = std::move(gradient);
      scale(reduced, factor);
      sums[index] = sums[index].defined() ? sums[index].add_(reduced) : reduced;
    }
  }
}

void ShardedAccumulator::hand_out(std::vector<at::Tensor> sums) const {
  for (std::size_t index = 0; index < sums.size(); ++index) {
    weights().all()[index].parameter.mutable_grad() = std::move(sums[index]);
  }
}

void ShardedAccumulator::start_scatter(const std::vector<at::Tensor>& sums, double factor,
                                       double loss_scale) {
  scatter_->open(sums, factor);  // NOLINT(bugprone-unchecked-optional-access)
  // These are local gradients that no backward of autograd's has brought.
  for (const int weight : weights().indices()) {
    if (const at::Tensor& gradient = weights().all()[weight].parameter.grad(); gradient.defined()) {
      scale(gradient.detach(), loss_scale);
      take(weight);
    }
  }
}

std::vector<at::Tensor> ShardedAccumulator::finish_scatter() {
  for (const int weight : weights().indices()) {
    take(weight);
  }
  return scatter_->finish(/*failed=*/false);  // NOLINT(bugprone-unchecked-optional-access)
}

void ShardedAccumulator::abandon_scatter() noexcept {
  try {
    drop_gradients();
    if (scatter_ && scatter_->is_open()) {
      scatter_->finish(/*failed=*/true);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller has the first cause
  }
}

void ShardedAccumulator::open_plain_scatter() {
  std::vector<at::Tensor> earlier(sums_.size());
  collect(earlier, 1);
  start_scatter(earlier, plain_factor(), 1);
  ++plain_.count;
}

void ShardedAccumulator::begin_plain_backward(bool sends_now) {
  end_plain_backward();
  // Once the ranks have agreed, running out of memory would leave the others waiting.
  allocate();
  const unsigned news = kPlainBackward | news_of_gradients();
  if (sends_now) {
    handshake({}, news);
  } else {
    plain_.unsent_news = news;
  }
  open_plain_scatter();
}

void ShardedAccumulator::end_plain_backward() {
  if (is_open_ || !plain_hooks_ || !scatter_ || !scatter_->is_open()) {
    return;
  }
  const bool has_succeeded = plain_hooks_->end_backward();
  if (const std::optional<unsigned> news = std::exchange(plain_.unsent_news, std::nullopt)) {
    auto give_up = c10::make_scope_exit([&] { scatter_->close(); });
    handshake({}, *news);
    give_up.release();
  }
  auto forget = c10::make_scope_exit([this] { plain_ = {}; });
  if (has_succeeded) {
    hand_out(finish_scatter());
    forget.release();
    return;
  }
  abandon_scatter();
  if (plain_.count > 1) {
    warn_("a backward has failed, so the gradients of the earlier ones were dropped too");
  }
}

void ShardedAccumulator::reduce_plain_gradients() {
  if (scatter_) {
    begin_plain_backward(/*sends_now=*/true);
    hand_out(finish_scatter());
  }
}

void ShardedAccumulator::open(bool has_backward) {
  if (is_open_) {
    return;
  }
  end_plain_backward();
  is_open_ = true;
  if (batch().flushes) {
    drop_gradients();
  }
  for (const Weight& weight : weights().all()) {
    const at::Tensor& gradient = weight.parameter.grad();
    has_backward = has_backward || (gradient.defined() && !is_reduced(gradient));
  }
  const MicroBatch& own = batch();
  const unsigned place = own.is_last ? kEndsCycle : kGoesOn;
  // FSDP2 reduces a micro-batch of weight 0 like any other, NaN or not.
  const bool may_overflow = own.has_grad_scaler || (!scatter_ && has_backward && own.weight == 0);
  const unsigned news = kMicroBatch | (own.flushes ? 0 : place) | (has_backward ? kBackward : 0) |
                        (may_overflow ? kMayOverflow : 0);
  const Reducer::Numbers numbers{own.weight, own.lr_hash, own.lr_hash * own.lr_hash};
  allocate();
  Reducer::Numbers sums = handshake(numbers, news | (own.flushes ? 0 : news_of_gradients()));
  // Another rank runs more backward passes than this one, and needs it for their reduction.
  while ((news_of_all_ & kPlainBackward) != 0) {
    open_plain_scatter();
    hand_out(finish_scatter());
    sums = handshake(numbers, news | news_of_gradients());
  }
  plain_ = {};
  may_overflow_ = may_overflow_ || (news_of_all_ & kMayOverflow) != 0;
  if (sums[0] == 0) {
    drop_gradients();
  } else {
    require_same_rates(reducer_, sums[1], sums[2]);
    total_weight_ += sums[0];
    unit_ = unit_ > 0 ? unit_ : divisor_for(settings_, sums[0], reducer_.size());
    // As one quotient, so that it is exactly 1 in the usual case.
    collect(sums_, own.loss_scale * (settings_.averages_ranks ? reducer_.size() : 1) / unit_);
  }
  std::vector<at::Tensor> so_far = std::exchange(sums_, std::vector<at::Tensor>(sums_.size()));
  if (!scatter_) {
    // FSDP2 adds to `.grad`.
    hand_out(std::move(so_far));
  } else if ((news_of_all_ & kBackward) != 0) {
    start_scatter(so_far, own.weight > 0 ? own.weight * (1 / unit_) : 0, own.loss_scale);
  } else {
    sums_ = std::move(so_far);
  }
}

at::Tensor ShardedAccumulator::weighted(const at::Tensor& loss) const {
  // FSDP2 divides by the number of ranks.
  const double factor = batch().weight > 0 ? batch().weight * reducer_.size() / unit_ : 0;
  const c10::AutoGradMode recording(true);
  return scatter_ || factor == 1 ? loss : loss.mul(factor);
}

void ShardedAccumulator::add(int weight, const at::Tensor& gradient) {
  if (scatter_) {
    scatter_->add(weight, gradient);
  }
}

void ShardedAccumulator::reduce_through(int bucket) {
  if (scatter_) {
    scatter_->send_through(bucket);
  }
}

void ShardedAccumulator::close() {
  if (!scatter_) {
    collect(sums_, 1);
  } else if (scatter_->is_open()) {
    sums_ = finish_scatter();
  }
  is_open_ = false;
}

void ShardedAccumulator::finish() {
  // A rank that has run out of batches takes part in the rest of the others' cycle.
  for (bool goes_on = true; goes_on;) {
    open(/*has_backward=*/false);
    close();
    goes_on = batch().flushes && (news_of_all_ & kGoesOn) != 0;
  }
  if (!batch().is_last) {
    return;
  }
  set_news(
      {.any_has_batches = (news_of_all_ & kEndsCycle) != 0, .any_has_grad_scaler = may_overflow_});
  const c10::NoGradGuard no_grad;
  const double factor = unit_ / divisor_for(settings_, total_weight_, reducer_.size());
  for (const at::Tensor& sum : sums_) {
    if (sum.defined()) {
      scale(sum, factor / batch().loss_scale);
    }
  }
  total_weight_ > 0 ? hand_out(sums_) : drop_gradients();
  clear();
}

bool ShardedAccumulator::abandon() noexcept {
  if (!std::exchange(is_open_, false)) {
    return false;
  }
  abandon_scatter();
  clear();
  return true;
}

void ShardedAccumulator::clear() {
  std::ranges::fill(sums_, at::Tensor());
  total_weight_ = unit_ = 0;
  may_overflow_ = false;
  plain_ = {};
}

void ShardedAccumulator::list_state(StateFields& fields, bool is_mid_cycle) {
  const auto parts = std::make_shared<std::vector<at::Tensor>>(sums_.size());
  fields.after_loading([this] { clear(); });
  for (const int index : weights().indices()) {
    const Weight& weight = weights().all()[index];
    const at::Tensor& sum = sums_[index];
    (*parts)[index] = is_sharded_gradient(sum) ? gradient_part(sum).own : sum;
    fields.tensor("window.sum." + weight.name, (*parts)[index], [this, index, &weight] {
      return scatter_ ? scatter_->new_part(index) : at::empty_like(weight.parameter);
    });
  }
  fields.after_loading([this, parts] {
    for (int index = 0; index < std::ssize(sums_); ++index) {
      const at::Tensor part = std::move((*parts)[index]);
      sums_[index] = scatter_ && part.defined()
                         ? scatter_->sharded(index, scatter_->unused_part(index).copy_(part))
                         : part;
    }
  });
  fields.real("window.total_weight", total_weight_);
  if (is_mid_cycle) {
    fields.real("window.unit", unit_);
  }
}

}  // namespace refleet::detail
