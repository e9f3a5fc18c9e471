# The kernels are compiled once for each instruction set, each time into a namespace of its own.

option(POOLGRAD_EMULATE_AVX512 "For tests: build the 16-lane kernels for AVX2" OFF)

add_library(poolgrad_fast STATIC fast.cc)
target_link_libraries(poolgrad_fast PRIVATE poolgrad_core)

function(add_kernels isa vector_bytes)
  add_library(poolgrad_${isa} OBJECT
    adaptive_pool.cc
    average_grad.cc
    channels_last_grad.cc
    channels_last_pool.cc
    flat_grad.cc
    long_average_grad.cc
    max_grad.cc
    max_pool.cc
    planes_as_channels.cc
    planners.cc
    position_check.cc
    scatter.cc
    separable_max_grad.cc
    tiling.cc
    unrolled_grad.cc
    windows.cc)
  target_link_libraries(poolgrad_${isa} PRIVATE poolgrad_core)
  target_compile_definitions(poolgrad_${isa} PRIVATE POOLGRAD_ISA=${isa} POOLGRAD_VECTOR_BYTES=${vector_bytes})
  # The loops are vectorised by hand, so the compiler's own attempts would only cost build time.
  target_compile_options(poolgrad_${isa} PRIVATE -ffp-contract=off -fno-tree-vectorize -Wno-psabi ${ARGN})
  target_sources(poolgrad_fast PRIVATE $<TARGET_OBJECTS:poolgrad_${isa}>)
endfunction()

include(CheckCXXSourceCompiles)

# Without GCC's vector extensions, as under MSVC, the general kernels serve everything.
check_cxx_source_compiles("
  typedef float Floats __attribute__((vector_size(16)));
  typedef int Ints __attribute__((vector_size(16)));
  Ints larger(Floats a, Floats b) { return __builtin_convertvector(a > b ? a : b, Ints); }
  int main() {}" POOLGRAD_HAS_VECTORS)
if(MSVC OR NOT POOLGRAD_HAS_VECTORS)
  return()
endif()

add_kernels(baseline 16)
target_compile_definitions(poolgrad_fast PRIVATE POOLGRAD_HAS_BASELINE)

# GCC on Windows does not align the stack for AVX.
check_cxx_source_compiles("
  #if !defined(__x86_64__) || defined(_WIN32)
  #error
  #endif
  int main() { return __builtin_cpu_supports(\"avx512bw\"); }" POOLGRAD_HAS_AVX)
if(NOT POOLGRAD_HAS_AVX)
  return()
endif()

add_kernels(avx2 32 -mavx2 -mf16c)
target_compile_definitions(poolgrad_fast PRIVATE POOLGRAD_HAS_AVX)

if(POOLGRAD_EMULATE_AVX512)
  add_kernels(avx512 64 -mavx2 -mf16c -DPOOLGRAD_EMULATE_AVX512 -Wno-ignored-attributes)
  target_compile_definitions(poolgrad_fast PRIVATE POOLGRAD_EMULATE_AVX512)
else()
  add_kernels(avx512 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
  # GCC 12's own AVX-512 header sets this warning off.
  target_compile_options(poolgrad_avx512 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
