cmake_minimum_required(VERSION 3.20)
project(onnx_poolgrad LANGUAGES NONE)

# Git without symlinks, as on Windows by default, leaves a text file here and the wheel would lack the rewrites.
if(SKBUILD AND NOT EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/../onnx_poolgrad/rewrites/__init__.py")
  message(FATAL_ERROR
    "onnx_poolgrad/rewrites should be a symbolic link to ../rewrites, but in this copy it leads nowhere. "
    "Clone with 'git clone -c core.symlinks=true', or replace it with a copy of the rewrites folder.")
endif()

if("$ENV{ONNX_POOLGRAD_NO_NATIVE}")
  message(STATUS "ONNX_POOLGRAD_NO_NATIVE is set: building without the native library")
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR
    "onnx-poolgrad needs a C++17 compiler for its native kernels, and none works here. Install one "
    "(Debian, Ubuntu: apt install g++; macOS: xcode-select --install; Windows: Visual Studio's C++ tools), or "
    "set ONNX_POOLGRAD_NO_NATIVE=1 to install without them and use the standard target.")
endif()
enable_language(CXX)

option(POOLGRAD_TESTS "Build the kernels' own test program" OFF)
option(POOLGRAD_FUZZER "Build the kernels' libFuzzer target; needs clang" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include_directories("${CMAKE_CURRENT_SOURCE_DIR}")
if(MSVC)
  add_compile_options(/W3 /permissive-)
else()
  # Only multiply_add fuses, so that results do not depend on the compiler.
  add_compile_options(-Wall -Wextra -ffp-contract=off)
endif()

# Definitions register themselves and nothing refers to them, so they are linked as objects, not archives.
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS core/*.cc families/*.cc)
file(GLOB vector_sources CONFIGURE_DEPENDS families/*/simd/*.cc)
list(REMOVE_ITEM portable_sources ${vector_sources})
add_library(poolgrad_portable OBJECT ${portable_sources})
target_precompile_headers(poolgrad_portable PRIVATE <functional> <memory> <stdexcept> <string> <variant> <vector>)
if(POOLGRAD_TESTS OR POOLGRAD_FUZZER)
  set_source_files_properties(core/plan.cc PROPERTIES COMPILE_DEFINITIONS POOLGRAD_CHECKED_SCRATCH)
endif()

find_package(Threads REQUIRED)
add_library(poolgrad_kernels INTERFACE)
target_sources(poolgrad_kernels INTERFACE $<TARGET_OBJECTS:poolgrad_portable>)
target_link_libraries(poolgrad_kernels INTERFACE Threads::Threads)
include(simd/builds.cmake)

add_library(onnx_poolgrad SHARED host/attributes.cc host/node.cc host/register.cc)
target_link_libraries(onnx_poolgrad PRIVATE poolgrad_kernels)
if(APPLE)
  target_link_options(onnx_poolgrad PRIVATE "LINKER:-exported_symbol,_RegisterCustomOps")
elseif(WIN32)
  set_target_properties(onnx_poolgrad PROPERTIES PREFIX "")
else()
  # nodelete: the op descriptions are made once, and outlive every session that unloads the library.
  target_link_options(onnx_poolgrad PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/host/exports.map" "LINKER:-z,nodelete,-z,defs")
endif()
install(TARGETS onnx_poolgrad
  LIBRARY DESTINATION onnx_poolgrad
  RUNTIME DESTINATION onnx_poolgrad
  ARCHIVE DESTINATION lib COMPONENT import_library EXCLUDE_FROM_ALL)

if(POOLGRAD_TESTS OR POOLGRAD_FUZZER)
  add_subdirectory(../tests/custom_ops/native tests)
endif()
