find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

# Adds the program `name`, built from every source in `folder`, as one test.
function(refleet_test name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${name} ${sources})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE GTest::gtest_main GTest::gmock ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 600)
endfunction()

refleet_test(plan_tests plan refleet_plan rapidcheck)
refleet_test(library_tests library refleet)
target_precompile_headers(library_tests PRIVATE <gmock/gmock.h> <torch/torch.h>)
