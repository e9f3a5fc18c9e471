// Lets Python and the checks ask which kernels a build has for this CPU.
#include "core/cpu.h"

#ifdef _WIN32
#define POOLGRAD_VISIBLE __declspec(dllexport)
#else
#define POOLGRAD_VISIBLE __attribute__((visibility("default")))
#endif

// "avx512", "avx2" or "baseline", or "general" in a build without tuned kernels.
extern "C" POOLGRAD_VISIBLE const char* poolgrad_instruction_set() noexcept {
#ifdef POOLGRAD_HAS_VECTORS
  const poolgrad::CpuFeatures& cpu = poolgrad::cpu_features();
  return cpu.avx512 ? "avx512" : cpu.avx2 ? "avx2" : "baseline";
#else
  return "general";
#endif
}
