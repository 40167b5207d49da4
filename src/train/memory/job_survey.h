// Lists what a job holds on its device between steps, or will once its first update has run.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace refleet::detail {

class OptimizerCore;

/// One weight, its gradient, or its optimizer state with its master.
struct Holding {
  /// In the order in which they go to the host. State crosses the link once for each update,
  /// gradients once for each micro-batch, and weights in both forward and backward.
  enum class Part : std::uint8_t { kState, kGradient, kFrozenWeight, kTrainedWeight };

  Part part = Part::kState;
  /// Null and -1 for a weight that no known optimizer trains, and for its gradient.
  OptimizerCore* optimizer = nullptr;
  int weight = -1;
  /// Once it exists, and how much of that is now on the device and on the host.
  std::int64_t bytes = 0;
  std::int64_t device_bytes = 0;
  std::int64_t host_bytes = 0;
  /// What of it can move. A gradient has none, since it moves with its bucket.
  std::vector<c10::Storage> storages;
  /// The sizes of the state's tensors, while those have yet to be made.
  std::vector<std::int64_t> expected;
  /// For a gradient: it is a plain `.grad`, which the step makes within its own budget.
  bool is_made_by_step = false;
  bool may_move = false;
  bool belongs_on_host = false;
};

struct JobTensors {
  std::span<const at::Tensor> of_models;
  /// The batch, and whatever else the step reads.
  std::span<const at::Tensor> others;
};

struct JobSurvey {
  /// With `updates_in_backward`, the optimizers' weights need no room for gradients.
  static JobSurvey take(const JobTensors& tensors,
                        std::span<const std::shared_ptr<OptimizerCore>> optimizers,
                        bool updates_in_backward);

  /// What the parts will take where they belong.
  [[nodiscard]] std::int64_t bytes(bool on_host) const;
  [[nodiscard]] std::int64_t bytes(Holding::Part part, bool on_host) const;
  /// Gives the device all that another limit, or loading, has put on the host.
  void prefer_device();
  /// For a survey that outlives a step, and must keep no memory alive.
  [[nodiscard]] JobSurvey without_storages() &&;

  c10::Device device = c10::kCPU;
  /// In the order in which they go to the host.
  std::vector<Holding> holdings;
  /// All else on the device. The CPU has no such count, so there it is only JobTensors::others.
  std::int64_t other_bytes = 0;
};

}  // namespace refleet::detail
