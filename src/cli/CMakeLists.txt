# Both libraries are headers alone, so a copy of those serves where no package is installed.
function(refleet_find_headers package header)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    find_path(${package}_INCLUDE_DIR ${header} REQUIRED)
    add_library(${package}::${package} INTERFACE IMPORTED)
    target_include_directories(${package}::${package} INTERFACE ${${package}_INCLUDE_DIR})
  endif()
endfunction()
refleet_find_headers(CLI11 CLI/CLI.hpp)
refleet_find_headers(nlohmann_json nlohmann/json.hpp)

# The default training text is compiled in, so that the program runs from any folder.
file(READ ${PROJECT_SOURCE_DIR}/LICENSE default_text)
file(CONFIGURE OUTPUT generated/default_text.inc CONTENT "R\"text(@default_text@)text\"\n" @ONLY)

add_executable(refleet_cli)
refleet_batch(refleet_cli cli LEVEL 0 FOLDERS cli EXCEPT cli/graph_json.cpp)
# It includes no torch, and has to be optimised to read a large file in seconds.
target_sources(refleet_cli PRIVATE graph_json.cpp)
set_target_properties(refleet_cli PROPERTIES OUTPUT_NAME refleet)
target_include_directories(refleet_cli PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_compile_definitions(refleet_cli PRIVATE REFLEET_VERSION="${PROJECT_VERSION}")
target_link_libraries(refleet_cli PRIVATE refleet CLI11::CLI11 nlohmann_json::nlohmann_json)
