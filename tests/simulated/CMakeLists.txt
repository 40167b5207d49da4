add_library(simulated_device SHARED)
refleet_batch(simulated_device simulated ROOT ${PROJECT_SOURCE_DIR}/tests FOLDERS simulated)
target_include_directories(simulated_device PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(simulated_device PRIVATE refleet ${CMAKE_DL_LIBS})
# The arithmetic is in torch's kernels, and optimising torch's templates takes long.
target_compile_options(simulated_device PRIVATE -O0 -DNDEBUG -fvisibility-inlines-hidden)
# `./dev bench counts` runs on it.
add_dependencies(refleet_programs simulated_device)

# Beside the package in build/python, so that `import simulated_device` works wherever refleet does.
set(package ${PROJECT_BINARY_DIR}/python/simulated_device)
set_target_properties(simulated_device PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/simulated_device.py ${package}/__init__.py SYMBOLIC)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/simulated_kernels.py ${package}/kernels.py SYMBOLIC)

set(REFLEET_SIMULATED_KERNELS ${CMAKE_CURRENT_BINARY_DIR}/kernels CACHE PATH
  "Where the simulated device keeps the kernels that it has compiled")
target_compile_definitions(simulated_device PRIVATE
  KERNEL_COMPILER="${CMAKE_CXX_COMPILER}" KERNEL_FOLDER="${REFLEET_SIMULATED_KERNELS}")
