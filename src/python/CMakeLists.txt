execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED)
find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${TORCH_INSTALL_PREFIX}/lib REQUIRED)

pybind11_add_module(refleet_python NO_EXTRAS)
refleet_batch(refleet_python python LEVEL 1 FOLDERS python)
target_include_directories(refleet_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Use torch's copy of pybind11: types and exceptions pass between modules only if versions are equal.
if(EXISTS ${TORCH_INSTALL_PREFIX}/include/pybind11/pybind11.h)
  target_include_directories(refleet_python SYSTEM BEFORE PRIVATE ${TORCH_INSTALL_PREFIX}/include)
endif()
target_link_libraries(refleet_python PRIVATE refleet ${TORCH_PYTHON_LIBRARY})

# build/python holds an importable package: the extension, beside links to the Python sources.
set(package ${PROJECT_BINARY_DIR}/python/refleet)
set_target_properties(refleet_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(CONFIGURE OUTPUT ${package}/_torch_release.txt CONTENT "${torch_release}\n")
set(sources ${PROJECT_SOURCE_DIR}/python/refleet)
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${sources} ${sources}/*.py ${sources}/*.pyi)
foreach(file IN LISTS package_files)
  cmake_path(GET file PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${sources}/${file} ${package}/${file} SYMBOLIC)
endforeach()

# A wheel holds both libraries, and finds torch's beside it in site-packages.
if(SKBUILD)
  set_target_properties(refleet refleet_python PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
  install(FILES ${package}/_torch_release.txt DESTINATION refleet)
  install(TARGETS refleet refleet_python DESTINATION refleet)
endif()
