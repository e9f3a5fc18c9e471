#include "kernels/fast/fast.h"

namespace poolgrad::fast {

Isa chosen_isa() { return Isa::Baseline; }

Plan* plan(const Problem&, Isa) { return nullptr; }

}  // namespace poolgrad::fast
