// This build's product in int16.
#include "families/convolution/simd/loops.h"
#include "gemm/simd/quantise.h"

namespace poolgrad::convolution::POOLGRAD_ISA {

using namespace gemm::POOLGRAD_ISA;

const gemm::Int16Routines kInt16Routines = {kL,       kInt16Rows,       kInt16Columns,   speedup_of_pairs,
                                            quantise, has_spare_adders, write_own_terms, multiply_int16};

}  // namespace poolgrad::convolution::POOLGRAD_ISA
