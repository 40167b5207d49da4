# Defines the target `torch`, and sets Torch_VERSION and TORCH_INSTALL_PREFIX.
#
# `package` is the folder of Python's torch package, or empty. A wheel's own CMake files insist on a
# CUDA toolkit, which refleet does not need, so its libraries are named directly.
macro(refleet_find_torch package)
  if(TARGET torch)
    # The user's project has chosen one.
  elseif(EXISTS "${package}/lib/libc10.so" AND NOT IS_SYMLINK "${package}/lib/libc10.so")
    set(TORCH_INSTALL_PREFIX "${package}")
    file(STRINGS "${package}/version.py" Torch_VERSION REGEX "^__version__")
    string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" Torch_VERSION "${Torch_VERSION}")
    add_library(torch INTERFACE IMPORTED GLOBAL)
    target_include_directories(torch INTERFACE
      "${package}/include" "${package}/include/torch/csrc/api/include")
    # libtorch.so has no symbols, but brings the devices' kernels in.
    target_link_libraries(torch INTERFACE
      "-Wl,--push-state,--no-as-needed" "${package}/lib/libtorch.so" "-Wl,--pop-state"
      "${package}/lib/libtorch_cpu.so" "${package}/lib/libc10.so")
  else()
    find_package(Torch REQUIRED)
  endif()
endmacro()
