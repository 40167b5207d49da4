#include "train/memory/job_survey.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "backend/backend.h"
#include "backend/offload/host_storages.h"
#include "interop/tensor/storages.h"
#include "train/optimizer_core.h"

namespace refleet::detail {
namespace {

using Part = Holding::Part;

std::int64_t element_bytes_of(const at::Tensor& tensor) {
  return tensor.numel() * tensor.element_size();
}

class Surveyor {
 public:
  explicit Surveyor(c10::Device device) : survey_{.device = device} {}

  void add_optimizer(OptimizerCore& optimizer, bool updates_in_backward) {
    const UpdateCosts& costs = optimizer.update_costs();
    const std::vector<int> indices = optimizer.weights().indices();
    const std::vector<std::vector<at::Tensor>> states = optimizer.updater().state_of(indices);
    // A device's allocator shows state that the optimizer does not, once an update has made it.
    const bool expects_state =
        !costs.is_guess || survey_.device.is_cpu() || optimizer.updater().update_count() == 0;
    for (const int index : indices) {
      const Weight& weight = optimizer.weights().all()[index];
      const Holding own{
          .optimizer = &optimizer, .weight = index, .may_move = costs.obstacle.empty()};
      const bool trains = weight.parameter.requires_grad();
      add_state(own, states[index],
                states[index].empty() && trains && expects_state ? costs.weights[index].state_bytes
                                                                 : std::vector<std::int64_t>());
      if (!updates_in_backward) {
        add_gradient(own, weight.parameter);
      }
      add_weight(own, weight.parameter);
      if (uses_local_sgd(optimizer.composition().strategy)) {
        survey_.other_bytes += element_bytes_of(weight.updated());
      }
      trained_.insert(weight.parameter.unsafeGetTensorImpl());
    }
  }

  void add_model_tensor(const at::Tensor& tensor) {
    if (tensor.defined() && trained_.insert(tensor.unsafeGetTensorImpl()).second) {
      // An optimizer that we do not know would update a weight on the host at the link's speed.
      add_weight({.may_move = !tensor.requires_grad()}, tensor);
      if (tensor.is_leaf()) {
        add_gradient({}, tensor);
      }
    }
  }

  void add_other(const at::Tensor& tensor) {
    if (!trained_.contains(tensor.unsafeGetTensorImpl())) {
      Holding other;
      add(other, tensor);
      survey_.other_bytes += other.bytes;
    }
  }

  JobSurvey finish() {
    std::int64_t listed = 0;
    for (Holding& holding : survey_.holdings) {
      listed += holding.device_bytes;
      // Two updates of one storage would each store their own copy.
      holding.may_move = holding.may_move && supports(survey_.device, Feature::kHostStorages) &&
                         std::ranges::all_of(holding.storages, [&](const c10::Storage& storage) {
                           return uses_.at(storage.unsafeGetStorageImpl()) == 1;
                         });
    }
    if (!survey_.device.is_cpu()) {
      survey_.other_bytes = backend_for(survey_.device).usage(survey_.device).allocated - listed;
    }
    // The first layers are updated last, when no computation is left to hide their copies.
    std::ranges::reverse(survey_.holdings);
    std::ranges::stable_sort(survey_.holdings, {}, &Holding::part);
    return std::move(survey_);
  }

 private:
  void add(Holding& holding, const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.device() != survey_.device) {
      return;
    }
    if (unusual_kind(tensor) != nullptr) {
      // Its memory is out of our sight. On a device it is among the other tensors.
      survey_.other_bytes += element_bytes_of(tensor);
      return;
    }
    const c10::Storage& storage = tensor.storage();
    if (++uses_[storage.unsafeGetStorageImpl()] > 1) {
      return;
    }
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    holding.bytes += bytes;
    (is_on_host(storage) ? holding.host_bytes : holding.device_bytes) += bytes;
    if (is_on_host(storage) || movable_storage(tensor)) {
      holding.storages.push_back(storage);
    }
  }

  void add_state(Holding holding, const std::vector<at::Tensor>& tensors,
                 std::vector<std::int64_t> expected) {
    PartialUpdates& partial = holding.optimizer->partial_updates();
    add(holding, holding.optimizer->weights().all()[holding.weight].master);
    for (const at::Tensor& tensor : tensors) {
      add(holding, tensor);
    }
    holding.bytes += std::reduce(expected.begin(), expected.end());
    holding.device_bytes += partial.reserved_bytes(holding.weight, /*on_host=*/false);
    holding.host_bytes += partial.reserved_bytes(holding.weight, /*on_host=*/true);
    holding.may_move = holding.may_move &&
                       (!holding.storages.empty() || std::ranges::any_of(expected, [](auto bytes) {
                         return bytes >= kSmallestMovedBytes;
                       }));
    holding.expected = std::move(expected);
    const std::vector<bool>& is_state_on_host = partial.layout().is_state_on_host;
    holding.belongs_on_host =
        holding.may_move &&
        (holding.optimizer->offloads_state() ||
         (holding.weight < std::ssize(is_state_on_host) && is_state_on_host[holding.weight]));
    survey_.holdings.push_back(std::move(holding));
  }

  void add_gradient(Holding holding, const at::Tensor& weight) {
    holding.part = Part::kGradient;
    const Accumulator* accumulator =
        holding.optimizer != nullptr ? holding.optimizer->accumulator() : nullptr;
    holding.is_made_by_step = accumulator == nullptr;
    if (accumulator != nullptr) {
      const auto [bytes, is_allocated, is_on_host] = accumulator->footprint(holding.weight);
      holding.bytes = bytes;
      holding.belongs_on_host = is_on_host;
      (is_on_host ? holding.host_bytes : holding.device_bytes) = is_allocated ? bytes : 0;
    } else if (weight.requires_grad() && weight.device() == survey_.device) {
      holding.bytes =
          weight.numel() * static_cast<std::int64_t>(c10::elementSize(gradient_dtype(weight)));
      holding.device_bytes = weight.grad().defined() ? holding.bytes : 0;
    }
    holding.may_move = holding.may_move && holding.optimizer != nullptr &&
                       holding.optimizer->group().size() == 1 &&
                       holding.bytes >= kSmallestMovedBytes;
    survey_.holdings.push_back(std::move(holding));
  }

  void add_weight(Holding holding, const at::Tensor& weight) {
    holding.part = weight.requires_grad() ? Part::kTrainedWeight : Part::kFrozenWeight;
    add(holding, weight);
    holding.may_move = holding.may_move && !holding.storages.empty();
    holding.belongs_on_host = holding.host_bytes > 0;
    survey_.holdings.push_back(std::move(holding));
  }

  JobSurvey survey_;
  std::unordered_set<const c10::TensorImpl*> trained_;
  std::unordered_map<const c10::StorageImpl*, int> uses_;
};

c10::Device device_of_job(const JobTensors& tensors,
                          std::span<const std::shared_ptr<OptimizerCore>> optimizers) {
  c10::Device device = optimizers.empty() ? c10::kCPU : optimizers.front()->device();
  for (const std::span<const at::Tensor> list : {tensors.of_models, tensors.others}) {
    for (const at::Tensor& tensor : list) {
      device = device.is_cpu() && tensor.defined() && !tensor.is_meta() ? tensor.device() : device;
    }
  }
  return device;
}

}  // namespace

JobSurvey JobSurvey::take(const JobTensors& tensors,
                          std::span<const std::shared_ptr<OptimizerCore>> optimizers,
                          bool updates_in_backward) {
  Surveyor surveyor(device_of_job(tensors, optimizers));
  for (const std::shared_ptr<OptimizerCore>& optimizer : optimizers) {
    surveyor.add_optimizer(*optimizer, updates_in_backward);
  }
  for (const at::Tensor& tensor : tensors.of_models) {
    surveyor.add_model_tensor(tensor);
  }
  for (const at::Tensor& tensor : tensors.others) {
    surveyor.add_other(tensor);
  }
  return surveyor.finish();
}

std::int64_t JobSurvey::bytes(Part part, bool on_host) const {
  std::int64_t total = 0;
  for (const Holding& holding : holdings) {
    total += holding.part == part && holding.belongs_on_host == on_host ? holding.bytes : 0;
  }
  return total;
}

std::int64_t JobSurvey::bytes(bool on_host) const {
  std::int64_t total = on_host ? 0 : other_bytes;
  for (const Holding& holding : holdings) {
    total += holding.belongs_on_host == on_host ? holding.bytes : 0;
  }
  return total;
}

void JobSurvey::prefer_device() {
  for (Holding& holding : holdings) {
    const bool is_offloaded = holding.part == Part::kState && holding.optimizer->offloads_state();
    holding.belongs_on_host = holding.belongs_on_host && (is_offloaded || !holding.may_move);
  }
}

JobSurvey JobSurvey::without_storages() && {
  for (Holding& holding : holdings) {
    holding.storages.clear();
  }
  return std::move(*this);
}

}  // namespace refleet::detail
