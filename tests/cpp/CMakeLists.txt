find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

# Runs a command as the test `name`.
function(refleet_run name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT "RC_PARAMS=seed=1;REFLEET_PLAN_CACHE=off;UCX_TLS=self,sm;FI_PROVIDER=shm")
endfunction()

# Builds the program `name` from a batch of FOLDERS, or from one SOURCE.
function(refleet_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "SOURCE" "FOLDERS;LINK")
  add_executable(${name} ${test_SOURCE})
  if(test_FOLDERS)
    refleet_batch(${name} ${name} ROOT ${CMAKE_CURRENT_SOURCE_DIR} FOLDERS ${test_FOLDERS})
  endif()
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${name} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE GTest::gtest_main GTest::gmock ${test_LINK})
  # What is tested is in the library, and optimising torch's templates takes long.
  target_compile_options(${name} PRIVATE -O0)
endfunction()

refleet_test_program(plan_tests FOLDERS plan LINK refleet_core rapidcheck)
refleet_run(plan_tests plan_tests)

refleet_test_program(library_tests FOLDERS compile eager_budget recompute train LINK refleet)
refleet_batch(library_tests internal_tests ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  FOLDERS base backend interop ir compile/passes compile/schedule)
target_compile_definitions(library_tests PRIVATE PASS_CASES="${CMAKE_CURRENT_SOURCE_DIR}/compile/passes"
  DOCS_FOLDER="${PROJECT_SOURCE_DIR}/docs")
refleet_run(library_tests library_tests)

# The C++ in the docs becomes tests, one for each block.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_custom_command(OUTPUT docs_test.cpp DEPENDS ${pages} docs_test.awk
  COMMAND awk -f ${CMAKE_CURRENT_SOURCE_DIR}/docs_test.awk ${pages} > docs_test.cpp)
target_sources(library_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/docs_test.cpp)

if(REFLEET_BUILD_CLI)
  find_package(nlohmann_json CONFIG REQUIRED)
  refleet_test_program(parser_tests FOLDERS cli LINK refleet nlohmann_json::nlohmann_json)
  foreach(part graph_file graph_json text_io)
    target_sources(parser_tests PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/${part}.cpp)
  endforeach()
  refleet_run(parser_tests parser_tests)
endif()

refleet_test_program(recompute_example SOURCE ${PROJECT_SOURCE_DIR}/examples/recompute.cpp LINK refleet)
refleet_run(recompute_example recompute_example)

if(REFLEET_WITH_MPI)
  set(launcher ${MPIEXEC_EXECUTABLE} -hosts 127.0.0.1 -iface lo)
  refleet_test_program(rank_tests FOLDERS comm/ranks LINK refleet)
  refleet_run(two_rank_tests ${launcher} -n 2 $<TARGET_FILE:rank_tests>)
  refleet_run(three_rank_tests ${launcher} -n 3 $<TARGET_FILE:rank_tests> --gtest_filter=Collectives.*)

  refleet_test_program(convnet_example SOURCE ${PROJECT_SOURCE_DIR}/examples/convnet.cpp LINK refleet)
  refleet_run(convnet_example ${launcher} -n 2 $<TARGET_FILE:convnet_example>)

  refleet_test_program(failing_rank SOURCE comm/launch/failing_rank.cpp LINK refleet)
  refleet_test_program(launch_tests SOURCE comm/launch/launch_test.cpp)
  add_dependencies(launch_tests failing_rank)
  list(JOIN launcher " " launcher_command)
  target_compile_definitions(launch_tests PRIVATE
    LAUNCHER="${launcher_command}" FAILING_RANK="$<TARGET_FILE:failing_rank>")
  refleet_run(launch_tests launch_tests)
endif()
