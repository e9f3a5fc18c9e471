# A toolchain file for the clang, linker and system libraries that PyPI's ziglang holds.
# ZIG_TARGET is such as x86_64-windows-gnu, aarch64-linux-gnu.2.28 or aarch64-macos.14.0.
set(ZIG_TARGET x86_64-windows-gnu CACHE STRING "The platform to build for, in zig's words")
if(NOT ZIG)
  find_program(Python_EXECUTABLE NAMES python python3 REQUIRED)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0], end='')"
    OUTPUT_VARIABLE zig_folder COMMAND_ERROR_IS_FATAL ANY)
  find_program(ZIG zig PATHS "${zig_folder}" NO_DEFAULT_PATH REQUIRED)
endif()
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)

string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "${ZIG_TARGET}")
if(ZIG_TARGET MATCHES "-windows")
  set(CMAKE_SYSTEM_NAME Windows)
elseif(ZIG_TARGET MATCHES "-macos")
  set(CMAKE_SYSTEM_NAME Darwin)
  # CMake asks for this tool, but the library is linked with its final name.
  set(CMAKE_INSTALL_NAME_TOOL "${CMAKE_COMMAND}" CACHE FILEPATH "")
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()

set(CMAKE_C_COMPILER "${ZIG}" cc -target ${ZIG_TARGET})
set(CMAKE_CXX_COMPILER "${ZIG}" c++ -target ${ZIG_TARGET})
# zig compiles the system's libraries anew for each set of these options, so CMake's probes get the build's.
set(CMAKE_CXX_FLAGS_INIT "-O3 -g0")
set(CMAKE_CXX_ARCHIVE_CREATE "\"${ZIG}\" ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_APPEND "${CMAKE_CXX_ARCHIVE_CREATE}")
set(CMAKE_CXX_ARCHIVE_FINISH "")
# zig's driver takes neither of these.
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
