#include "interop/autograd/saved_tensors.h"

#include <refleet/detail/front_end.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <mutex>
#include <utility>

namespace refleet::detail {
namespace {

using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;

std::shared_ptr<Packer>& current_packer() {
  thread_local std::shared_ptr<Packer> packer;
  return packer;
}

class PackerHooks final : public SavedVariableHooks {
 public:
  explicit PackerHooks(std::shared_ptr<Packer> packer) : packer_(std::move(packer)) {}

  void call_pack_hook(const at::Tensor& tensor) override { unpacker_ = (*packer_)(tensor); }
  at::Tensor call_unpack_hook() override { return unpacker_(); }

 private:
  std::shared_ptr<Packer> packer_;
  Unpacker unpacker_;
};

class HookedEngine final : public Engine {
 public:
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_packer() ? std::make_unique<PackerHooks>(current_packer()) : nullptr;
  }
};

}  // namespace

std::shared_ptr<void> pack_saved_tensors(Packer packer) {
  // An engine that someone else installed, such as Python's in a process that embeds both, stays.
  static std::once_flag installed;
  std::call_once(installed, [] {
    if (&Engine::get_default_engine() == &Engine::get_base_engine()) {
      torch::autograd::set_default_engine_stub([]() -> Engine& {
        static HookedEngine engine;
        return engine;
      });
    } else {
      TORCH_WARN(
          "another autograd engine, such as Python's, is in place, so refleet's C++ interface "
          "cannot free saved tensors: recompute() and captures will save no memory. Call "
          "them from Python instead.");
    }
  });
  auto outer = std::exchange(current_packer(), std::make_shared<Packer>(std::move(packer)));
  return {nullptr, [outer = std::move(outer)](void* /*nothing*/) { current_packer() = outer; }};
}

std::shared_ptr<void> FrontEnd::pack_saved_tensors(Packer packer) {
  return detail::pack_saved_tensors(std::move(packer));
}

void FrontEnd::warn(const std::string& message) const {
  TORCH_WARN(message);
}

bool is_backward_running() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

}  // namespace refleet::detail
