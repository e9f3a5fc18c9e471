// Recurrence and its gradient, one number at a time.
#include <cmath>

#include "core/error.h"
#include "families/recurrent/sweep.h"

namespace poolgrad::recurrent {
namespace {

struct Single {
  float load(const float* row) const { return row[offset]; }
  void store(float* row, float value) const { row[offset] = value; }

  int64_t offset;
};

struct Scalars {
  using Number = float;

  template <class Body>
  static void each(int64_t count, const Body& body) {
    for (int64_t i = 0; i < count; ++i) body(Single{i});
  }

  static float exp(float x) { return std::exp(x); }
  static float tanh(float x) { return std::tanh(x); }
  static float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
  static float softplus(float x) { return (x < 0 ? 0 : x) + std::log1p(std::exp(-std::abs(x))); }
};

struct PlainWeights {
  void multiply(int64_t gate, const float* from, float* to, int64_t rows, int64_t pitch) const {
    const float* const block = r + gate * hidden * hidden;
    const int64_t column_step = is_gradient ? 1 : hidden, depth_step = is_gradient ? hidden : 1;
    for (int64_t row = 0; row < rows; ++row, from += pitch, to += pitch) {
      for (int64_t column = 0; column < hidden; ++column) {
        double sum = is_gradient ? to[column] : 0;
        for (int64_t k = 0; k < hidden; ++k)
          sum += double{from[k]} * block[column * column_step + k * depth_step];
        to[column] = static_cast<float>(sum);
      }
    }
  }

  const float* r;
  int64_t hidden;
  bool is_gradient;
};

}  // namespace

const int64_t* checked_lengths(const Problem& problem, const Call& call) {
  if (!problem.has_lengths) return nullptr;
  const auto* const lengths = call.input<int64_t>(problem.is_gradient ? GradIn::kLengths : In::kLengths);
  for (int64_t entry = 0; entry < problem.batch; ++entry) {
    if (lengths[entry] < 0 || lengths[entry] > problem.time)
      fail("lengths holds ", lengths[entry], " for entry ", entry, ", expected 0 to ", problem.time);
  }
  return lengths;
}

Plan* general(const Problem& problem, const Tuning& /*tuning*/) {
  return plan_of([=](const Call& call) {
    const int64_t* const lengths = checked_lengths(problem, call);
    const PlainWeights weights{call.input<float>(problem.is_gradient ? GradIn::kR : In::kR), problem.hidden,
                               problem.is_gradient};
    call.parallel(problem.batch, [&](int64_t entry) {
      Sweep<Scalars, PlainWeights>(problem, call, weights, lengths, {entry, entry + 1}).run();
    });
    return true;
  });
}

}  // namespace poolgrad::recurrent
