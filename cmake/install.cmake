# For C++ users. A wheel's files are listed in src/python.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/refleet)
install(TARGETS refleet EXPORT refleetTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/refleet TYPE INCLUDE)
install(EXPORT refleetTargets NAMESPACE refleet:: DESTINATION ${config_folder})
configure_package_config_file(cmake/refleetConfig.cmake.in refleetConfig.cmake
  INSTALL_DESTINATION ${config_folder})
write_basic_package_version_file(refleetConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/refleetTorch.cmake ${PROJECT_BINARY_DIR}/refleetConfig.cmake
  ${PROJECT_BINARY_DIR}/refleetConfigVersion.cmake DESTINATION ${config_folder})

set_target_properties(refleet PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(TARGET refleet_cli)
  set_target_properties(refleet_cli PROPERTIES
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS refleet_cli)
endif()
