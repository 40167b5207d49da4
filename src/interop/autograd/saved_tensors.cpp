#include "interop/autograd/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>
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

class Hooks final : public SavedVariableHooks {
 public:
  explicit Hooks(std::shared_ptr<Packer> packer) : packer_(std::move(packer)) {}

  void call_pack_hook(const at::Tensor& tensor) override { unpacker_ = (*packer_)(tensor); }
  at::Tensor call_unpack_hook() override { return unpacker_(); }

 private:
  std::shared_ptr<Packer> packer_;
  Unpacker unpacker_;
};

class HookedEngine final : public Engine {
 public:
  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_packer() ? std::make_unique<Hooks>(current_packer()) : nullptr;
  }
};

Engine& hooked_engine() {
  static HookedEngine engine;
  return engine;
}

}  // namespace

std::shared_ptr<void> pack_saved_tensors(Packer packer) {
  // An engine that someone else installed, such as Python's in a process that embeds both, stays.
  static std::once_flag installed;
  std::call_once(installed, [] {
    if (&Engine::get_default_engine() == &Engine::get_base_engine()) {
      torch::autograd::set_default_engine_stub(&hooked_engine);
    } else {
      TORCH_WARN(
          "another autograd engine, such as Python's, is in place, so refleet's C++ interface "
          "cannot drop saved tensors: recompute() and captures will save no memory. Call "
          "them from Python instead.");
    }
  });
  auto outer = std::exchange(current_packer(), std::make_shared<Packer>(std::move(packer)));
  return {nullptr, [outer = std::move(outer)](void* /*nothing*/) { current_packer() = outer; }};
}

}  // namespace refleet::detail
