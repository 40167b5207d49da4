find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

# The default training text is compiled in, so that the program runs from any folder.
file(READ ${PROJECT_SOURCE_DIR}/LICENSE default_text)
file(CONFIGURE OUTPUT generated/default_text.inc CONTENT "R\"text(@default_text@)text\"\n" @ONLY)

refleet_sources(cli_sources cli)
add_executable(refleet_cli ${cli_sources})
set_target_properties(refleet_cli PROPERTIES OUTPUT_NAME refleet)
target_include_directories(refleet_cli PRIVATE ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_compile_definitions(refleet_cli PRIVATE REFLEET_VERSION="${PROJECT_VERSION}")
target_link_libraries(refleet_cli PRIVATE refleet CLI11::CLI11 nlohmann_json::nlohmann_json)
