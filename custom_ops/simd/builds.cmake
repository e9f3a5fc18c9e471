# The families' simd/ folders are compiled once for each instruction set, each time into a namespace of its own.

option(POOLGRAD_EMULATE_AVX512 "For tests: build the 16-lane kernels for AVX2" OFF)

function(add_vector_build isa vector_bytes)
  add_library(poolgrad_${isa} OBJECT ${vector_sources})
  target_compile_definitions(poolgrad_${isa} PRIVATE POOLGRAD_ISA=${isa} POOLGRAD_VECTOR_BYTES=${vector_bytes})
  # The loops are vectorised by hand, so the compiler's own attempts would only cost build time.
  target_compile_options(poolgrad_${isa} PRIVATE -fno-tree-vectorize -Wno-psabi ${ARGN})
  if(vector_bytes GREATER 16)
    target_precompile_headers(poolgrad_${isa} PRIVATE <immintrin.h>)
  endif()
  target_sources(poolgrad_kernels INTERFACE $<TARGET_OBJECTS:poolgrad_${isa}>)
endfunction()

include(CheckCXXSourceCompiles)

# Without GCC's vector extensions, as under MSVC, the general kernels serve everything.
check_cxx_source_compiles("
  typedef float Floats __attribute__((vector_size(16)));
  typedef int Ints __attribute__((vector_size(16)));
  Ints larger(Floats a, Floats b) { return __builtin_convertvector(a > b ? a : b, Ints); }
  int main() {}" POOLGRAD_HAS_VECTORS)
if(MSVC OR NOT POOLGRAD_HAS_VECTORS)
  message(WARNING
    "This compiler builds only the general kernels, which are many times slower than the tuned ones. "
    "Build with GCC or clang; on Windows, with --toolchain cmake/zig.cmake.")
  return()
endif()

add_vector_build(baseline 16)
target_compile_definitions(poolgrad_portable PRIVATE POOLGRAD_HAS_VECTORS)

# Windows aligns the stack to 16 bytes. clang realigns it for wider vectors, and GCC does not.
check_cxx_source_compiles("
  #if !defined(__x86_64__) || (defined(_WIN32) && !defined(__clang__))
  #error
  #endif
  int main() {}" POOLGRAD_HAS_AVX)
if(NOT POOLGRAD_HAS_AVX)
  return()
endif()

add_vector_build(avx2 32 -mavx2 -mfma -mf16c)
target_compile_definitions(poolgrad_portable PRIVATE POOLGRAD_HAS_AVX)

if(POOLGRAD_EMULATE_AVX512)
  add_vector_build(avx512 64 -mavx2 -mfma -mf16c -DPOOLGRAD_EMULATE_AVX512 -Wno-ignored-attributes)
  target_include_directories(poolgrad_avx512 PRIVATE ../tests/custom_ops/native)
  target_compile_definitions(poolgrad_portable PRIVATE POOLGRAD_EMULATE_AVX512)
else()
  add_vector_build(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512)
  # GCC 12's own AVX-512 header sets these warnings off.
  target_compile_options(poolgrad_avx512 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
endif()
