// For tests on CPUs without AVX-512: the intrinsics that vector.h uses, from SIMDe, so that the very same
// 16-lane kernels can run there. The compiler splits the 64-byte vector types by itself.
#pragma once

#include <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
