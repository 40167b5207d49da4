find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

# Runs a command as the test `name`.
function(refleet_run name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT "RC_PARAMS=seed=1;UCX_TLS=self,sm;FI_PROVIDER=shm")
endfunction()

# Builds the program `name` from the sources that match `pattern`, and runs it as one test.
function(refleet_test name pattern)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "LINK;LAUNCHER")
  file(GLOB sources CONFIGURE_DEPENDS ${pattern})
  add_executable(${name} ${sources})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE GTest::gtest_main GTest::gmock ${test_LINK})
  # What is tested is in the library, and optimising torch's templates takes long.
  target_compile_options(${name} PRIVATE -O0)
  refleet_run(${name} ${test_LAUNCHER} $<TARGET_FILE:${name}>)
endfunction()

refleet_test(plan_tests plan/*.cpp LINK refleet_plan rapidcheck)
refleet_test(library_tests library/*.cpp LINK refleet)
target_precompile_headers(library_tests PRIVATE <gmock/gmock.h> <torch/torch.h>)
if(REFLEET_BUILD_CLI)
  find_package(nlohmann_json CONFIG REQUIRED)
  refleet_test(parser_tests parsers/*.cpp LINK refleet nlohmann_json::nlohmann_json)
  foreach(part graph_file printable read_file)
    target_sources(parser_tests PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/${part}.cpp)
  endforeach()
endif()
refleet_test(recompute_example ${PROJECT_SOURCE_DIR}/examples/recompute.cpp LINK refleet)
target_precompile_headers(recompute_example REUSE_FROM library_tests)

# The C++ in the docs becomes tests, one for each block.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT docs_test.cpp DEPENDS ${pages} docs_test.awk
  COMMAND awk -f ${CMAKE_CURRENT_SOURCE_DIR}/docs_test.awk ${pages} > docs_test.cpp)
target_sources(library_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/docs_test.cpp)

if(REFLEET_WITH_MPI)
  set(launcher ${MPIEXEC_EXECUTABLE} -hosts 127.0.0.1 -iface lo)
  refleet_test(two_rank_tests ranks/*.cpp LINK refleet LAUNCHER ${launcher} -n 2)
  target_precompile_headers(two_rank_tests REUSE_FROM library_tests)
  refleet_run(three_rank_tests ${launcher} -n 3
    $<TARGET_FILE:two_rank_tests> --gtest_filter=Collectives.*)

  refleet_test(convnet_example ${PROJECT_SOURCE_DIR}/examples/convnet.cpp
    LINK refleet LAUNCHER ${launcher} -n 2)
  target_precompile_headers(convnet_example REUSE_FROM library_tests)

  add_executable(failing_rank launch/failing_rank.cpp)
  set_target_properties(failing_rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(failing_rank PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(failing_rank PRIVATE refleet)
  refleet_test(launch_tests launch/*_test.cpp)
  add_dependencies(launch_tests failing_rank)
  list(JOIN launcher " " launcher_command)
  target_compile_definitions(launch_tests PRIVATE
    LAUNCHER="${launcher_command}" FAILING_RANK="$<TARGET_FILE:failing_rank>")
endif()
