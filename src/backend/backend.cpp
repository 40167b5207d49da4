#include "backend/backend.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <chrono>
#include <mutex>
#include <unordered_map>

#include "backend/cpu/interpreter.h"
#include "backend/cuda/cuda_driver.h"
#include "backend/cuda/generated_kernel.h"

namespace refleet::detail {
namespace {

Backend& entry_for(c10::DeviceType type) {
  static auto backends = [] {
    std::array<Backend, c10::COMPILE_TIME_MAX_DEVICE_TYPES> all;
    all[static_cast<int>(c10::kCPU)] = {.interprets = true};
    all[static_cast<int>(c10::kCUDA)] = {.compiler = &compile_for_cuda};
    return all;
  }();
  return backends.at(static_cast<int>(type));
}

}  // namespace

FusedKernel* fused_kernel_in(const c10::IValue& argument) {
  return argument.isCapsule() ? dynamic_cast<FusedKernel*>(argument.toCapsule().get()) : nullptr;
}

double Backend::time(c10::Device device, c10::function_ref<void()> work) {
  if (device.is_cpu() || device.is_meta()) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  c10::Event start(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  c10::Event end(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  start.record(stream);
  work();
  end.record(stream);
  end.synchronize();
  constexpr double kMilliseconds = 1e-3;
  return kMilliseconds * start.elapsedTime(end);
}

c10::intrusive_ptr<FusedKernel> Backend::kernel_for(FusedExpr expr, c10::Device device) const {
  static std::mutex mutex;
  static std::unordered_map<std::string, c10::weak_intrusive_ptr<FusedKernel>> known;
  const std::string key = device.str() + ' ' + expr.key();
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) {
    if (auto kernel = found->second.lock()) {
      return kernel;
    }
  }
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  auto kernel = generates_kernels() ? make_generated_kernel(std::move(expr), device, compiler)
                                    : make_interpreted_kernel(std::move(expr));
  known.insert_or_assign(key, c10::weak_intrusive_ptr(kernel));
  return kernel;
}

const Backend& backend_for(c10::Device device) {
  return entry_for(device.type());
}

void register_backend(c10::DeviceType type, const Backend& backend) {
  entry_for(type) = backend;
}

}  // namespace refleet::detail
