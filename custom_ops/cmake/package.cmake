# What is installed: the CMake package by default, and the wheel's library as the component `python`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/onnx_poolgrad")
configure_package_config_file(cmake/config.cmake.in onnx_poolgrad-config.cmake INSTALL_DESTINATION "${package_folder}")
write_basic_package_version_file(onnx_poolgrad-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS onnx_poolgrad ${archive_target} EXPORT onnx_poolgrad)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT onnx_poolgrad NAMESPACE onnx_poolgrad:: FILE targets.cmake DESTINATION "${package_folder}")
install(FILES "${PROJECT_BINARY_DIR}/onnx_poolgrad-config.cmake" "${PROJECT_BINARY_DIR}/onnx_poolgrad-config-version.cmake"
  DESTINATION "${package_folder}")

if(NOT POOLGRAD_STATIC)
  install(FILES $<TARGET_FILE:onnx_poolgrad> DESTINATION onnx_poolgrad COMPONENT python EXCLUDE_FROM_ALL)
endif()
