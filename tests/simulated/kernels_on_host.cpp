// Gives the simulated device refleet's generated kernels: the same source, compiled for the host.
#include <c10/util/hash.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/cuda_compiler.h"
#include "simulated/launch.h"
#include "simulated/row_threads.h"

namespace refleet::simulated {
namespace {

namespace fs = std::filesystem;

/// What CUDA has built in. It includes no header, which would take ten times as long as the kernel.
constexpr std::string_view kBefore = R"cpp(
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
  static thread_local struct {
    unsigned x, y;
  } blockIdx, blockDim, threadIdx;
  extern "C" {
  float expf(float), logf(float), sqrtf(float), sinf(float), cosf(float), tanhf(float), erff(float);
  float fmaf(float, float, float), fmaxf(float, float);
  }
  static float rsqrtf(float x) {
    return 1.f / sqrtf(x);
  }
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __fadd_rn(x, y) ((x) + (y))
#define __fsub_rn(x, y) ((x) - (y))
#define __fmul_rn(x, y) ((x) * (y))
#define __fdiv_rn(x, y) ((x) / (y))
#define half_to_float(bits) ((float)__builtin_bit_cast(_Float16, bits))
#define float_to_half(x) __builtin_bit_cast(unsigned short, (_Float16)(x))
#define __shared__ static thread_local
  static unsigned min(unsigned x, unsigned y) {
    return x < y ? x : y;
  }
  static thread_local void (*sync_row_threads)();
  static void __syncthreads() {
    const unsigned own = threadIdx.x;
    sync_row_threads();
    threadIdx.x = own;
  }
  static float __shfl_xor_sync(unsigned, float x, unsigned step) {
    __shared__ float by_thread[1024];
    by_thread[threadIdx.x] = x;
    __syncthreads();
    x = by_thread[threadIdx.x ^ step];
    __syncthreads();
    return x;
  }
)cpp";

/// Runs the threads `first` to `end` along x, one after another.
constexpr std::string_view kAfter = R"cpp(
  extern "C" void run(const Arguments* a, unsigned block, unsigned y, unsigned first, unsigned end,
                      unsigned size_x, unsigned size_y, void (*sync)()) {
    blockDim = {size_x, size_y};
    blockIdx.x = block;
    sync_row_threads = sync;
    for (unsigned x = first; x < end; ++x) {
      threadIdx = {x, y};
      fused(*a);
    }
  }
)cpp";

using Run = void (*)(const std::int64_t*, unsigned, unsigned, unsigned, unsigned, unsigned,
                     unsigned, void (*)());

/// Taking turns is slow, so only the rows of the first and the last block have all their threads.
void run_blocks(Run run, const detail::Launch& launch) {
  const auto& [words, blocks, size_x, size_y, is_by_row] = launch;
  for (unsigned block = 0; block < blocks; ++block) {
    for (unsigned y = 0; y < size_y; ++y) {
      if (is_by_row && size_x > 1 && (block == 0 || block + 1 == blocks)) {
        run_in_turns(size_x, [&](unsigned x) {
          run(words.data(), block, y, x, x + 1, size_x, size_y, &sync_row_threads);
        });
      } else {
        const unsigned threads = is_by_row ? 1 : size_x;
        run(words.data(), block, y, 0, threads, threads, size_y, nullptr);
      }
    }
  }
}

/// A misaligned vector stops the process, as it would a GPU.
Run build(const std::string& source) {
  const std::string text = std::string(kBefore) + source + std::string(kAfter);
  const fs::path library = fs::path(KERNEL_FOLDER) / (c10::sha1(text).str() + ".so");
  if (!fs::exists(library)) {
    fs::create_directories(KERNEL_FOLDER);
    const std::string draft = library.string() + std::to_string(getpid());
    std::ofstream(draft + ".cpp") << text;
    const std::string command =
        "'" KERNEL_COMPILER
        "' -std=c++17 -O1 -w -ffp-contract=off -fno-strict-aliasing "
        "-fsanitize=alignment -fsanitize-undefined-trap-on-error -shared -fPIC -o '" +
        draft + "' '" + draft + ".cpp'";
    if (std::system(command.c_str()) != 0) {  // NOLINT(bugprone-command-processor)
      throw detail::KernelError("the host's compiler refused " + draft + ".cpp");
    }
    fs::remove(draft + ".cpp");
    fs::rename(draft, library);
  }
  return reinterpret_cast<Run>(dlsym(dlopen(library.c_str(), RTLD_NOW), "run"));
}

/// Returns the source to compile, or null to fail. Tests use it to inspect or corrupt sources.
const char* (*source_hook)(const char*) = nullptr;

detail::Launcher compile(const std::string& source, c10::Device /*device*/) {
  const char* text = source_hook == nullptr ? source.c_str() : source_hook(source.c_str());
  if (text == nullptr) {
    throw detail::KernelError("the simulated device has no compiler");
  }
  return [run = build(text)](const detail::Launch& given, std::span<const at::Tensor> inputs,
                             std::span<const at::Tensor> results) {
    std::vector<at::Tensor> tensors(inputs.begin(), inputs.end());
    tensors.insert(tensors.end(), results.begin(), results.end());
    launch(tensors, [run, given] { run_blocks(run, given); });
  };
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): loading the library registers it
[[maybe_unused]] const bool kIsRegistered = [] {
  detail::register_compiler(c10::kPrivateUse1, &compile);
  return true;
}();

}  // namespace

extern "C" {

void sim_set_source_hook(const char* (*hook)(const char*)) {
  source_hook = hook;
}

/// The assembler's log and the PTX, or the error, until the next call.
const char* sim_compile_with_nvrtc(const char* source, int architecture) {
  static std::string text;
  try {
    const detail::NvrtcOutput output = detail::compile_with_nvrtc(source, architecture);
    text = output.log.substr(0, output.log.find('\0')) + output.ptx;
  } catch (const detail::KernelError& error) {
    text = error.what();
  }
  return text.c_str();
}

std::size_t sim_cached_image_bytes(const char* source) {
  return detail::cached_image(source, 90).size();
}

}  // extern "C"

}  // namespace refleet::simulated
