// CUDA C++ to machine code, through the NVRTC that comes with torch. It needs no GPU.
#pragma once

#include <string>

namespace refleet::detail {

struct NvrtcOutput {
  /// A cubin, or PTX for a GPU that is newer than NVRTC.
  std::string image;
  std::string ptx;
  /// With the assembler's count of registers and spills.
  std::string log;
};

/// `architecture` is as in sm_90. Both throw KernelError.
NvrtcOutput compile_with_nvrtc(const std::string& source, int architecture);

/// The image, from the cache on disk if it is there.
std::string cached_image(const std::string& source, int architecture);

}  // namespace refleet::detail
