cmake_minimum_required(VERSION 3.24)
file(STRINGS ../pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(onnx_poolgrad VERSION ${version} LANGUAGES NONE)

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
    "(Debian, Ubuntu: apt install g++; macOS: xcode-select --install), or "
    "set ONNX_POOLGRAD_NO_NATIVE=1 to install without them and use the standard target.")
endif()
enable_language(CXX)

option(POOLGRAD_STATIC "Build a static library, not a shared one" OFF)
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
if(EMSCRIPTEN)
  set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
  add_compile_options(-msimd128 -pthread -fwasm-exceptions)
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

if(EMSCRIPTEN)
  include(wasm/module.cmake)
  return()
endif()

file(GLOB host_sources CONFIGURE_DEPENDS host/*.cc trainer/*.cc)
if(POOLGRAD_STATIC)
  # A linker would leave the definitions out of an archive, unless it is told to take all.
  set(archive_target poolgrad_archive)
  add_library(poolgrad_archive STATIC ${host_sources})
  set_target_properties(poolgrad_archive PROPERTIES OUTPUT_NAME onnx_poolgrad)
  target_compile_definitions(poolgrad_archive PRIVATE POOLGRAD_STATIC)
  target_link_libraries(poolgrad_archive PRIVATE $<BUILD_INTERFACE:poolgrad_kernels> Threads::Threads)
  add_library(onnx_poolgrad INTERFACE)
  target_link_libraries(onnx_poolgrad INTERFACE
    "$<LINK_LIBRARY:WHOLE_ARCHIVE,$<INSTALL_INTERFACE:onnx_poolgrad::>poolgrad_archive>")
else()
  add_library(onnx_poolgrad SHARED ${host_sources} shared/instruction_set.cc shared/pinning.cc)
  target_compile_definitions(onnx_poolgrad PRIVATE $<TARGET_PROPERTY:poolgrad_portable,COMPILE_DEFINITIONS>)
  target_link_libraries(onnx_poolgrad PRIVATE poolgrad_kernels)
  if(WIN32)
    set_target_properties(onnx_poolgrad PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  elseif(NOT APPLE)
    # nodelete: the op descriptions are made once, and outlive every session that unloads the library.
    target_link_options(onnx_poolgrad PRIVATE
      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/host/exports.map" "LINKER:-z,nodelete,-z,defs")
  endif()
endif()
target_include_directories(onnx_poolgrad INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:include>)
add_library(onnx_poolgrad::onnx_poolgrad ALIAS onnx_poolgrad)
include(cmake/package.cmake)

if(POOLGRAD_TESTS OR POOLGRAD_FUZZER)
  add_subdirectory(../tests/custom_ops/native tests)
endif()
