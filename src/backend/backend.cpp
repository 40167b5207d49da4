#include "backend/backend.h"

#include <array>
#include <mutex>
#include <unordered_map>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/accelerator_backend.h"
#include "backend/cuda/cuda_compiler.h"

namespace refleet::detail {
namespace {

AcceleratorBackend& accelerator_backend(c10::DeviceType type) {
  static auto backends = [] {
    std::array<AcceleratorBackend, c10::COMPILE_TIME_MAX_DEVICE_TYPES> all;
    all[static_cast<int>(c10::kCUDA)] = AcceleratorBackend(&compile_for_cuda);
    return all;
  }();
  return backends.at(static_cast<int>(type));
}

}  // namespace

FusedKernel* fused_kernel_in(const c10::IValue& argument) {
  return argument.isCapsule() ? dynamic_cast<FusedKernel*>(argument.toCapsule().get()) : nullptr;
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
  auto kernel = make_kernel(std::move(expr), device);
  known.insert_or_assign(key, c10::weak_intrusive_ptr(kernel));
  return kernel;
}

const Backend& backend_for(c10::Device device) {
  static const CpuBackend cpu;
  return device.is_cpu() ? static_cast<const Backend&>(cpu) : accelerator_backend(device.type());
}

void register_compiler(c10::DeviceType type, Compiler compiler) {
  accelerator_backend(type) = AcceleratorBackend(compiler);
}

std::unique_ptr<MemoryMeter> MemoryMeter::start(c10::Device device, std::int64_t resident_bytes,
                                                std::shared_ptr<BlockPool> pool) {
  return backend_for(device).start_meter(device, resident_bytes, std::move(pool));
}

std::int64_t available_memory(c10::Device device) {
  return backend_for(device).available_bytes(device);
}

}  // namespace refleet::detail
