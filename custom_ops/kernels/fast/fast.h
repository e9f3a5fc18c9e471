// The tuned kernels' entry point.
#pragma once

#include "kernels/plan.h"

namespace poolgrad::fast {

enum class Isa { Baseline, Avx2, Avx512 };

// The widest instruction set that both this CPU and ONNX_POOLGRAD_ISA allow. Reads the variable on each
// call, and throws Error if it holds an unknown name.
Isa chosen_isa();

// A Planner for `isa`, which must be no wider than this CPU's. On each axis of `problem`, the window's
// extent, its stride and each pad are at most kMaxOvershoot more than the input's size.
Plan* plan(const Problem& problem, Isa isa);

constexpr int64_t kMaxOvershoot = 32;

// The sizes at which the kernels change their ways. Tests shrink them, to reach every way with small tensors.
struct Tuning {
  int64_t tile_bytes;    // of X or dX, worked on at a time
  int64_t stream_bytes;  // an output of this size or more is written past the cache
};

Plan* plan_with(const Problem& problem, Isa isa, const Tuning& tuning);

}  // namespace poolgrad::fast
