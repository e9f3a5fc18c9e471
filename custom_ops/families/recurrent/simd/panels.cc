// The vector kernel of Recurrence and its gradient. R is cut into panels once, and read in order at each
// step.
#include "families/recurrent/sweep.h"
#include "gemm/simd/packing.h"
#include "gemm/simd/strided.h"
#include "simd/tanh.h"

namespace poolgrad::recurrent::POOLGRAD_ISA {
namespace {

using namespace gemm::POOLGRAD_ISA;
using gemm::View;

static_assert(kPadding % kPanel == 0);

struct Vectors {
  using Number = Floats;

  template <class Body>
  POOLGRAD_INLINE static void each(int64_t count, const Body& body) {
    for_each_vector({0, count}, body);
  }

  POOLGRAD_INLINE static Floats exp(Floats x) { return bounded_exponential(clamped(x, -80, 80)); }
  // Negating would flip a NaN's sign, and which of two NaNs a sum keeps depends on how rows are shared out.
  POOLGRAD_INLINE static Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(0.0F - x)); }
  POOLGRAD_INLINE static Floats tanh(Floats x) { return hyperbolic_tangent(x); }

  static Floats softplus(Floats x) {
    const Floats small = exp(-magnitude(x));
    return larger(Floats{}, x) + from_lanes<float>([&](int lane) { return __builtin_log1pf(small[lane]); });
  }
};

class Panels {
 public:
  Panels(const Problem& problem, const Call& call, const Tuning& tuning)
      : hidden_(problem.hidden),
        in_gate_(ceil_div(hidden_, kPanel)),
        is_gradient_(problem.is_gradient),
        memory_(problem.gates * in_gate_ * hidden_ * kPanel * kSize<float>) {
    const auto* const r = call.input<float>(is_gradient_ ? GradIn::kR : In::kR);
    const Split split(problem.gates * in_gate_, problem.gates * hidden_ * hidden_ * kSize<float>, tuning);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t panel = split.of(task).begin; panel < split.of(task).end; ++panel)
        pack({r + panel / in_gate_ * hidden_ * hidden_, hidden_}, panel % in_gate_ * kPanel, at(panel));
    });
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): it is written through a View
  void multiply(int64_t gate, const float* from, float* to, int64_t rows, int64_t pitch) const {
    for (int64_t panel = 0; panel < in_gate_; ++panel) {
      gemm::POOLGRAD_ISA::multiply({from, pitch, 1}, at(gate * in_gate_ + panel), rows, hidden_,
                                   {to + panel * kPanel, pitch}, is_gradient_);
    }
  }

 private:
  View<float> at(int64_t panel) const { return {memory_.as<float>() + panel * hidden_ * kPanel, kPanel}; }

  void pack(View<const float> block, int64_t first, View<float> to) const {
    const int64_t count = min(kPanel, hidden_ - first);
    if (!is_gradient_) return transpose(block.from(first, 0), count, hidden_, 1, to, kPanel);
    for (int64_t k = 0; k < hidden_; ++k) copy_row(block[k] + first, count, 1, to[k], kPanel);
  }

  int64_t hidden_, in_gate_;
  bool is_gradient_;
  Scratch memory_;
};

}  // namespace

Plan* panels(const Problem& problem, const Tuning& tuning) {
  // Each task reads all of R at each step, so there are as few as keep the cores busy.
  constexpr int64_t kTile = 4, kMostEntries = 64;
  const int64_t entries = min(kMostEntries, round_up(ceil_div(problem.batch, tuning.cores), kTile));
  return plan_of([=](const Call& call) {
    const int64_t* const lengths = checked_lengths(problem, call);
    const Panels weights(problem, call, tuning);
    call.parallel(ceil_div(problem.batch, entries), [&](int64_t task) {
      const DenormalsAsZero while_gradients_vanish;
      const Range own = {task * entries, min(problem.batch, (task + 1) * entries)};
      Sweep<Vectors, Panels>(problem, call, weights, lengths, own).run();
    });
    return true;
  });
}

}  // namespace poolgrad::recurrent::POOLGRAD_ISA
