#include "core/cpu.h"

#ifdef POOLGRAD_HAS_AVX
#include <cpuid.h>
#endif

namespace poolgrad {
namespace {

// __builtin_cpu_supports would need a part of the compiler's runtime that clang lacks on Windows.
CpuFeatures detect() {
  CpuFeatures features{};
#ifdef POOLGRAD_HAS_AVX
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  features.amd = __get_cpuid(0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return features;
  if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return features;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return features;

  // The bits of XCR0 for XMM and YMM, and for the masks and both parts of ZMM.
  [[maybe_unused]] constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
  unsigned saved = 0;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  features.avx2 = has_all(saved, kAvxRegisters) && has_all(ebx, bit_AVX2);
#ifdef POOLGRAD_EMULATE_AVX512
  features.avx512 = features.avx2;
#else
  features.avx512 = features.avx2 && has_all(saved, kAvx512Registers) &&
                    has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  features.vnni = features.avx512 && has_all(ecx, bit_AVX512VNNI);
#endif
#endif
  return features;
}

}  // namespace

const CpuFeatures& cpu_features() {
  static const CpuFeatures features = detect();
  return features;
}

}  // namespace poolgrad
