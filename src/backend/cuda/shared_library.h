// CUDA's libraries are opened at run time, so that refleet builds and runs without them.
#pragma once

#include <dlfcn.h>

#include <string>

#include "backend/backend.h"

namespace refleet::detail {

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

}  // namespace refleet::detail
