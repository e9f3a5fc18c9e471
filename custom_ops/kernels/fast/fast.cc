// Chooses among the builds of the kernels. This file itself is built for the baseline.
#include "kernels/fast/fast.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "kernels/error.h"

namespace poolgrad::fast {

namespace baseline {
Plan* plan(const Problem& problem, const Tuning& tuning);
}
namespace avx2 {
Plan* plan(const Problem& problem, const Tuning& tuning);
}
namespace avx512 {
Plan* plan(const Problem& problem, const Tuning& tuning);
}

namespace {

// A tile and its inputs fit the smallest first-level cache. An output beyond the second size would leave
// the last-level cache before its reader came to it.
constexpr Tuning kTuning = {12 << 10, 12 << 20};

Isa widest_isa() {
#ifdef POOLGRAD_HAS_AVX
  __builtin_cpu_init();
  // Every CPU with AVX2 has F16C too, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2")) return Isa::Baseline;
#ifdef POOLGRAD_EMULATE_AVX512
  return Isa::Avx512;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? Isa::Avx512 : Isa::Avx2;
#endif
#else
  return Isa::Baseline;
#endif
}

Isa allowed_isa() {
  const char* variable = std::getenv("ONNX_POOLGRAD_ISA");
  const std::string name = variable ? variable : "";
  if (name == "baseline") return Isa::Baseline;
  if (name == "avx2") return Isa::Avx2;
  if (name == "avx512" || name.empty()) return Isa::Avx512;
  fail("ONNX_POOLGRAD_ISA is '", name, "', expected baseline, avx2 or avx512");
}

}  // namespace

Isa chosen_isa() { return std::min(widest_isa(), allowed_isa()); }

Plan* plan(const Problem& problem, Isa isa) { return plan_with(problem, isa, kTuning); }

// A build declines rows and channel counts too narrow for its vectors, so the narrower builds come next.
Plan* plan_with([[maybe_unused]] const Problem& problem, [[maybe_unused]] Isa isa,
                [[maybe_unused]] const Tuning& tuning) {
  Plan* found = nullptr;
#ifdef POOLGRAD_HAS_AVX
  if (isa >= Isa::Avx512) found = avx512::plan(problem, tuning);
  if (!found && isa >= Isa::Avx2) found = avx2::plan(problem, tuning);
#endif
#ifdef POOLGRAD_HAS_BASELINE
  if (!found) found = baseline::plan(problem, tuning);
#endif
  return found;
}

}  // namespace poolgrad::fast
