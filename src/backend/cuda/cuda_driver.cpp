#include "backend/cuda/cuda_driver.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <array>

#include "backend/cuda/nvrtc.h"
#include "backend/cuda/shared_library.h"

namespace refleet::detail {
namespace {

constexpr int kMajorCapability = 75;
constexpr int kMinorCapability = 76;

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw KernelError("fused kernels need NVIDIA's driver, libcuda.so.1");
  }
  return library;
}

struct Driver {
  static const Driver& instance() {
    static const Driver driver;
    return driver;
  }

  /// A thread on which torch has not used the device yet has no context.
  void in_context(void* context, c10::function_ref<void()> action) const {
    push_context(context);
    const auto pop = c10::make_scope_exit([&] { std::ignore = pop_context.status_of(&context); });
    action();
  }

  void* library = open_driver();
  LibraryFunction<int*, int> get_device{library, "cuDeviceGet"};
  LibraryFunction<int*, int, int> get_attribute{library, "cuDeviceGetAttribute"};
  LibraryFunction<void**, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  LibraryFunction<void*> push_context{library, "cuCtxPushCurrent_v2"};
  LibraryFunction<void**> pop_context{library, "cuCtxPopCurrent_v2"};
  LibraryFunction<void**, const void*> load_module{library, "cuModuleLoadData"};
  LibraryFunction<void**, void*, const char*> get_function{library, "cuModuleGetFunction"};
  LibraryFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  void*, const void* const*, void**>
      launch{library, "cuLaunchKernel"};
};

}  // namespace

Launcher compile_for_cuda(const std::string& source, c10::Device device) {
  const Driver& driver = Driver::instance();
  int handle = 0;
  int major = 0;
  int minor = 0;
  void* context = nullptr;
  void* function = nullptr;
  driver.get_device(&handle, device.index());
  driver.get_attribute(&major, kMajorCapability, handle);
  driver.get_attribute(&minor, kMinorCapability, handle);
  const std::string image = cached_image(source, (10 * major) + minor);
  driver.retain_context(&context, handle);
  driver.in_context(context, [&] {
    void* module = nullptr;
    driver.load_module(&module, image.c_str());
    driver.get_function(&function, module, "fused");
  });
  return [&driver, device, context, function](const Launch& launch, auto /*inputs*/,
                                              auto /*results*/) {
    void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
    const std::array<const void*, 1> parameters{launch.words.data()};
    driver.in_context(context, [&] {
      driver.launch(function, launch.blocks, 1, 1, launch.threads_x, launch.threads_y, 1, 0, stream,
                    parameters.data(), nullptr);
    });
  };
}

}  // namespace refleet::detail
