// Computes deferred storages: the ops behind them become a program, which is tiled and run.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/schedule/plan_tiles.h"
#include "deferred/deferred_tensor.h"

namespace refleet::detail {

class DeferredProgram {
 public:
  /// Storages that have their memory are left out. Throws std::runtime_error if an operand that the
  /// others depend on has changed.
  explicit DeferredProgram(std::span<const c10::Storage> storages);

  [[nodiscard]] bool is_empty() const { return targets_.empty(); }
  /// What the results take, and the root of the first. The program must not be empty.
  [[nodiscard]] std::int64_t result_bytes() const;
  [[nodiscard]] const DeferredRoot& root() const { return *root_; }

  /// `tile_bytes` is the memory that the plan should need beside the results.
  [[nodiscard]] TilePlan plan(std::int64_t tile_bytes) const;
  /// Gives the storages their memory, or throws and leaves them deferred. `meter` may be null.
  void run(const TilePlan& plan, MemoryMeter* meter) const;

 private:
  void append(const DeferredOp& deferred);
  ValueId add_input(const HeldOperand& held, c10::Device device, const DeferredOp& reader);

  Program program_;
  std::vector<at::Tensor> inputs_;
  /// By the program's output.
  std::vector<c10::Storage> targets_;
  std::shared_ptr<const DeferredRoot> root_;
  std::unordered_map<const DeferredOp*, OpId> op_ids_;
};

}  // namespace refleet::detail
