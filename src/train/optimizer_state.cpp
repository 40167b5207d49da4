// The parts of OptimizerCore that save and load it.
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <stdexcept>

#include "train/gradients/own_parts.h"
#include "train/optimizer_core.h"
#include "train/state/resharding.h"
#include "train/state/training_state.h"

namespace refleet::detail {

void OptimizerCore::handshake_for_state(bool loads) {
  end_plain_backward();
  const auto position = static_cast<double>(loads ? 0 : micro_batches_);
  const Reducer::Numbers sums = reducer_.handshake(
      loads ? Reducer::Purpose::kLoad : Reducer::Purpose::kSave, {position, position * position});
  if (!reducer_.were_equal(sums[0], sums[1])) {
    throw std::runtime_error(
        "the ranks are out of step: they are at different micro-batches of an update. Save after "
        "the same step on all of them");
  }
  note_new_group();
}

bool OptimizerCore::has_own_state() const {
  const DistributedStrategy& strategy = composition_.strategy;
  return std::ranges::any_of(composition_.applied, [&](const std::string& name) {
    return name != "recompute" && name != "fp16_allreduce" && name != "sharding" &&
           (name != "gradient_merge" || micro_batches_ > 0) &&
           (name != "amp" || scales_loss(strategy) || weights_.has_masters());
  });
}

void OptimizerCore::list_state(StateFields& fields) {
  constexpr std::int64_t kFormat = 1;
  if (fields.loads() && fields.dict().contains("format") && fields.dict().at("format") != kFormat) {
    throw std::invalid_argument("the optimizer state is from a later refleet; upgrade refleet");
  }
  fields.constant("format", kFormat);
  const DistributedStrategy& strategy = composition_.strategy;
  const std::int64_t micro_batches = fields.count("micro_batches", micro_batches_);
  fields.require(
      micro_batches < cycle_length(strategy),
      "it is further into an accumulation cycle than gradient_merge_configs.k_steps allows");
  const bool is_one_shard = weights_.owners().degree() > 1 && is_for_one_shard(fields);
  if (micro_batches > 0 || strategy.dgc || is_one_shard || uses_local_sgd(strategy)) {
    fields.constant("ranks", reducer_.size());
    fields.constant("rank", reducer_.group().rank());
  }
  fields.real("total_weight", loss_weight_);
  fields.tensor("total_loss", total_loss_,
                [this] { return at::empty({}, at::device(device_).dtype(at::kFloat)); });
  reducer_.list_state(fields);
  // One that only a memory limit has asked for is empty between steps.
  if (fields.loads() && micro_batches == 0 && !fields.dict().contains("window.total_weight")) {
    // The state is from a job with other ranks, which may have needed none.
    fields.after_loading([this] {
      hooks_.reset();
      if (accumulator_) {
        make_accumulator();
      }
    });
  } else if (needs_accumulator(reducer_.size())) {
    fields.require(
        micro_batches == 0 || fields.dict().contains("window.unit") == accumulator_->is_sharded(),
        "it is from between the micro-batches of an update, and only one of the two jobs "
        "is in sharding's stage 2 or 3");
    accumulator_->list_state(fields, micro_batches > 0);
  }
  updater_->list_state(fields);
}

StateFields OptimizerCore::state_fields() {
  if (awaits_step_ && is_cycle_complete_) {
    throw std::invalid_argument(
        "an update's gradients are waiting, which are not part of the state; call step() first");
  }
  if (is_fully_sharded_) {
    adapter_->require_reduced();
  }
  StateFields fields = StateFields::saving();
  list_state(fields);
  return fields;
}

void OptimizerCore::describe(RankState& state) {
  state.weights = &weights_;
  state.check_fields = [this](const StateDict& saved) {
    StateFields fields = StateFields::loading(saved);
    list_state(fields);
    fields.require_no_others();
  };
}

void OptimizerCore::with_own_parts(const std::function<void()>& action) const {
  // An update would overwrite masters that were loaded in place before the model.
  const OwnPartsInPlace own_parts(weights_, OwnPartsInPlace::Use::kMakeState);
  const c10::NoGradGuard no_grad;
  action();
}

void OptimizerCore::load_state(const std::optional<StateDict>& saved,
                               const std::function<void()>& load_wrapped) {
  if (!saved && has_own_state()) {
    throw std::invalid_argument(
        "the state is a plain optimizer's, and lacks what the strategy keeps; load it into the "
        "wrapped optimizer before you wrap that. lars and lamb start their moments from zero all "
        "the same");
  }
  const std::shared_ptr<void> loading = enter_loading();
  // Stage 2's gradients are laid out by owner, so it keeps its own.
  std::optional<Weights> other =
      saved && !shard_ranks_ ? with_saved_owners(weights_, *saved) : std::nullopt;
  const auto swap_owners = [&] {
    if (other) {
      std::swap(weights_, *other);
    }
  };
  swap_owners();
  auto undo = c10::make_scope_exit(swap_owners);
  StateFields fields =
      StateFields::loading(saved ? own_fields(*saved, shares_of(weights_)) : make_state_dict());
  if (saved) {
    list_state(fields);
    fields.require_no_others();
  }
  with_own_parts(load_wrapped);
  undo.release();
  fields.commit();
  updater_->trim_state();
  if (other) {
    lay_out_state();
  }
  if (saved) {
    hooks_.reset();
    is_cycle_complete_ = awaits_step_ = false;
  }
}

}  // namespace refleet::detail
