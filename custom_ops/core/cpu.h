// What this CPU can run. An instruction set counts only if the system also saves its registers.
#pragma once

namespace poolgrad {

struct CpuFeatures {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, BW, DQ and VL
  bool vnni;    // at 512 bits
  bool amd;
};

// All false in a build without AVX kernels.
const CpuFeatures& cpu_features();

}  // namespace poolgrad
