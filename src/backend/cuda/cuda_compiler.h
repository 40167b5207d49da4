// Compiles CUDA C++ with the NVRTC that comes with torch, and loads the result through NVIDIA's
// driver. Both libraries are opened at run time, so that refleet builds and runs without them.
#pragma once

#include <string>

#include "backend/backend.h"

namespace refleet::detail {

struct NvrtcOutput {
  /// A cubin, or PTX for a GPU that is newer than NVRTC.
  std::string image;
  std::string ptx;
  /// With the assembler's count of registers and spills.
  std::string log;
};

/// `architecture` is 90 for sm_90. This and cached_image() need no GPU, and throw KernelError.
NvrtcOutput compile_with_nvrtc(const std::string& source, int architecture);

/// The compiled image, from the cache on disk if it is there.
std::string cached_image(const std::string& source, int architecture);

/// CUDA's Compiler. The kernel stays loaded until the process ends.
Launcher compile_for_cuda(const std::string& source, c10::Device device);

}  // namespace refleet::detail
