#include "backend/cuda/cuda_compiler.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <vector>

#include "base/files.h"
#include "base/format.h"

namespace refleet::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kMaxImageBytes = 64 << 20;

/// One of a library's functions. All of those that we call return a status, where 0 is success.
template <typename... Parameters>
class LibraryFunction {
 public:
  LibraryFunction(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name))) {
    if (function_ == nullptr) {
      throw KernelError(std::string("CUDA's libraries have no ") + name);
    }
  }

  [[nodiscard]] int status_of(Parameters... arguments) const { return function_(arguments...); }

  void operator()(Parameters... arguments) const {
    if (const int status = function_(arguments...); status != 0) {
      throw KernelError(std::string(name_) + " failed with status " + std::to_string(status));
    }
  }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

/// Prefers torch's own NVRTC: another release's `exp` or `erf` may differ from ATen's in a bit.
void* open_nvrtc() {
  Dl_info c10{};
  dladdr(reinterpret_cast<void*>(&c10::GetAllocator), &c10);
  const fs::path torch = fs::path(c10.dli_fname).parent_path();
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  const int major = hooks.hasCUDART() ? static_cast<int>(hooks.versionCUDART() / 1000) : 13;
  const std::string name = format("libnvrtc.so.{}", major);
  for (const fs::path& folder : {torch / format("../../nvidia/cu{}/lib", major),
                                 torch / "../../nvidia/cuda_nvrtc/lib", torch, fs::path()}) {
    if (void* library = dlopen((folder / name).c_str(), RTLD_NOW)) {
      return library;
    }
  }
  throw KernelError(name + " is neither beside torch nor on the library path. Install NVRTC for " +
                    "torch's release of CUDA");
}

class Nvrtc {
 public:
  static const Nvrtc& instance() {
    static const Nvrtc nvrtc;
    return nvrtc;
  }

  [[nodiscard]] std::array<std::string, 4> flags(int architecture) const {
    int count = 0;
    count_architectures_(&count);
    std::vector<int> known(count);
    list_architectures_(known.data());
    std::erase_if(known, [&](int other) { return other > architecture; });
    if (known.empty()) {
      throw KernelError(format("NVRTC {} does not support sm_{}", version(), architecture));
    }
    const int newest = std::ranges::max(known);
    return {format("--gpu-architecture={}_{}", newest == architecture ? "sm" : "compute", newest),
            "--std=c++17", "--ptxas-options=-v", "--disable-warnings"};
  }

  [[nodiscard]] std::string version() const {
    int major = 0;
    int minor = 0;
    version_(&major, &minor);
    return format("{}.{}", major, minor);
  }

  [[nodiscard]] NvrtcOutput compile(const std::string& source, int architecture) const {
    const auto options = flags(architecture);
    std::vector<const char*> pointers(options.size());
    std::ranges::transform(options, pointers.begin(), &std::string::c_str);
    void* program = nullptr;
    create_(&program, source.c_str(), "fused.cu", 0, nullptr, nullptr);
    const auto destroy = c10::make_scope_exit([&] { std::ignore = destroy_.status_of(&program); });
    const auto fetch = [&](const Getter& getter) {
      std::size_t size = 0;
      getter.size(program, &size);
      std::string bytes(size, '\0');
      if (size > 0) {
        getter.bytes(program, bytes.data());
      }
      return bytes;
    };
    if (compile_.status_of(program, static_cast<int>(pointers.size()), pointers.data()) != 0) {
      throw KernelError("NVRTC could not compile a kernel: " + fetch(log_));
    }
    NvrtcOutput output{.image = fetch(cubin_), .ptx = fetch(ptx_), .log = fetch(log_)};
    output.image = output.image.empty() ? output.ptx : output.image;
    return output;
  }

 private:
  struct Getter {
    LibraryFunction<void*, std::size_t*> size;
    LibraryFunction<void*, char*> bytes;
  };

  void* library_ = open_nvrtc();
  LibraryFunction<int*, int*> version_{library_, "nvrtcVersion"};
  LibraryFunction<int*> count_architectures_{library_, "nvrtcGetNumSupportedArchs"};
  LibraryFunction<int*> list_architectures_{library_, "nvrtcGetSupportedArchs"};
  LibraryFunction<void**, const char*, const char*, int, const char* const*, const char* const*>
      create_{library_, "nvrtcCreateProgram"};
  LibraryFunction<void*, int, const char* const*> compile_{library_, "nvrtcCompileProgram"};
  LibraryFunction<void**> destroy_{library_, "nvrtcDestroyProgram"};
  Getter log_{.size = {library_, "nvrtcGetProgramLogSize"},
              .bytes = {library_, "nvrtcGetProgramLog"}};
  Getter cubin_{.size = {library_, "nvrtcGetCUBINSize"}, .bytes = {library_, "nvrtcGetCUBIN"}};
  Getter ptx_{.size = {library_, "nvrtcGetPTXSize"}, .bytes = {library_, "nvrtcGetPTX"}};
};

/// The driver's numbers for the attributes that give the compute capability.
constexpr int kMajorCapability = 75;
constexpr int kMinorCapability = 76;

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw KernelError("fused kernels need NVIDIA's driver, libcuda.so.1");
  }
  return library;
}

struct CudaDriver {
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

NvrtcOutput compile_with_nvrtc(const std::string& source, int architecture) {
  return Nvrtc::instance().compile(source, architecture);
}

std::string cached_image(const std::string& source, int architecture) {
  const Nvrtc& nvrtc = Nvrtc::instance();
  const fs::path folder = cache_folder("kernels");
  const fs::path file =
      folder /
      c10::sha1(nvrtc.version() + c10::Join(" ", nvrtc.flags(architecture)) + source).str();
  // A file is its image's hash and then the image, since the driver would trust a damaged one.
  const auto hash_of = [](const std::string& image) { return c10::sha1(image).str(); };
  try {
    const std::string stored = read_whole_file(file, kMaxImageBytes);
    const std::size_t end = stored.find('\n');
    if (std::string image = stored.substr(end + 1); stored.substr(0, end) == hash_of(image)) {
      return image;
    }
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): it is not there yet
  }
  std::string image = nvrtc.compile(source, architecture).image;
  try {
    fs::create_directories(folder);
    replace_whole_file(file, hash_of(image) + '\n' + image);
  } catch (const std::system_error& error) {
    TORCH_WARN_ONCE("refleet cannot keep its kernels, so each process compiles them again: ",
                    error.what(), ". Set REFLEET_CACHE to a folder that can be written.");
  }
  return image;
}

Launcher compile_for_cuda(const std::string& source, c10::Device device) {
  static const CudaDriver driver;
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
  return [device, context, function](const Launch& launch, auto /*inputs*/, auto /*results*/) {
    void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
    const std::array<const void*, 1> parameters{launch.words.data()};
    driver.in_context(context, [&] {
      driver.launch(function, launch.blocks, 1, 1, launch.threads_x, launch.threads_y, 1, 0, stream,
                    parameters.data(), nullptr);
    });
  };
}

}  // namespace refleet::detail
