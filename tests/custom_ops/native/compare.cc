#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>

#include "kernels/error.h"
#include "kernels/half.h"
#include "kernels/runner.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

// An allocation that ends with its last element, so that AddressSanitizer sees any access beyond it.
template <class T>
class Buffer {
 public:
  Buffer(int64_t size, bool misaligned, int fill = 0)
      : size_(size), storage_(new T[size + misaligned]), data_(storage_.get() + misaligned) {
    std::memset(static_cast<void*>(data_), fill, size * sizeof(T));
  }

  T* data() const { return size_ == 0 ? nullptr : data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  int64_t size() const { return size_; }
  T& operator[](int64_t i) const { return data_[i]; }
  bool operator==(const Buffer& other) const {
    return std::memcmp(data_, other.data_, size_ * sizeof(T)) == 0;
  }

 private:
  int64_t size_;
  std::unique_ptr<T[]> storage_;
  T* data_;
};

class BackwardsExecutor : public Executor {
 public:
  void parallel_for(size_t count, void (*task)(void*, size_t), void* state) const override {
    while (count > 0) task(state, --count);
  }
};

struct ScratchDeleter {
  void operator()(void* scratch) const { ::operator delete(scratch, std::align_val_t{kScratchAlignment}); }
};

bool run_task(const Plan& plan, const Tensors& tensors, Range units, int scratch_fill) {
  const size_t bytes = plan.work().scratch_bytes;
  const std::unique_ptr<void, ScratchDeleter> scratch(
      bytes == 0 ? nullptr : ::operator new(bytes, std::align_val_t{kScratchAlignment}));
  if (scratch) std::memset(scratch.get(), scratch_fill, bytes);
  return plan.run(tensors, units, scratch.get());
}

template <class T>
class Comparison {
 public:
  Comparison(const Trial& trial, const Problem& problem)
      : trial_(trial),
        problem_(problem),
        x_count_(problem.batch * problem.channels * problem.x_plane),
        y_count_(problem.batch * problem.channels * problem.y_plane),
        random_(trial.seed + 1),
        x_(draw(is_gradient(problem.op) && problem.op != Op::MaxPoolGrad ? 0 : x_count_)),
        dy_(draw(is_gradient(problem.op) ? y_count_ : 0)),
        positions_(problem.op == Op::MaxPoolGradFromPositions ? y_count_ : 0, trial.misaligned),
        indices_(problem.op == Op::MaxPoolGradFromIndices ? y_count_ : 0, trial.misaligned) {
    if (positions_.size() > 0) draw_positions();
    if (indices_.size() > 0) draw_indices();
  }

  // Returns how many tuned kernels were compared.
  int run() const {
    const Results expected = results(0x55);
    const bool valid = run_general(problem_, tensors(x_, dy_, expected));
    if (!valid && !trial_.stray) disagree("the general kernel refused valid data");
    if (x_count_ == 0 || !suits_fast_kernels(problem_)) return 0;

    const Results bounds = results(0);
    if (valid && !selects()) sum_magnitudes(bounds);
    // Small tiles and early streaming take small tensors down the paths that are meant for large ones.
    const fast::Tuning tuning{int64_t{16} << trial_.seed % 11, trial_.seed / 11 % 3 == 0 ? 0 : 1 << 30};
    int compared = 0;
    for (int isa = 0; isa <= static_cast<int>(fast::chosen_isa()); ++isa) {
      const std::unique_ptr<Plan> plan(fast::plan_with(problem_, static_cast<fast::Isa>(isa), tuning));
      if (!plan) continue;
      const std::string name = "instruction set " + text(isa);
      const Results whole = results(0xff);
      const Results pieces = results(0x7b);
      const bool took_whole = run_task(*plan, tensors(x_, dy_, whole), {0, plan->work().units}, 0xff);
      const bool took_pieces = run_pieces_backwards(*plan, tensors(x_, dy_, pieces));
      if (!valid && (took_whole || took_pieces)) disagree(name + " took an index or position out of range");
      if (took_whole) check(name + " in one task", whole, expected, bounds);
      if (took_pieces) check(name + " in many tasks", pieces, expected, bounds);
      if (trial_.seed % 8 == 0) check_scratch(static_cast<fast::Isa>(isa));
      compared += took_whole;
    }
    return compared;
  }

 private:
  struct Results {
    Buffer<T> values;
    Buffer<uint8_t> positions;
    Buffer<int64_t> indices;
  };

  // Whether the op copies values rather than sums them.
  bool selects() const {
    return problem_.op == Op::MaxPoolWithPositions || problem_.op == Op::AdaptiveMaxPool;
  }

  Results results(int fill) const {
    return {{is_gradient(problem_.op) ? x_count_ : y_count_, trial_.misaligned, fill},
            {problem_.op == Op::MaxPoolWithPositions ? y_count_ : 0, trial_.misaligned, fill},
            {problem_.op == Op::AdaptiveMaxPool ? y_count_ : 0, trial_.misaligned, fill}};
  }

  Tensors tensors(const Buffer<T>& x, const Buffer<T>& dy, const Results& out) const {
    Tensors all{x.data(), dy.data(), positions_.data(),    indices_.data(),
                nullptr,  nullptr,   out.positions.data(), out.indices.data()};
    (is_gradient(problem_.op) ? all.dx : all.y) = out.values.data();
    return all;
  }

  Buffer<T> draw(int64_t count) {
    using Limits = std::numeric_limits<Wide<T>>;
    constexpr Wide<T> kSpecials[] = {Limits::infinity(),  -Limits::infinity(),  -Limits::infinity(),
                                     Limits::quiet_NaN(), -Limits::quiet_NaN(), -0.0};
    const unsigned rarity = 1u << random_() % 10;
    Buffer<T> buffer(count, trial_.misaligned);
    for (T& element : buffer) {
      const int steps = trial_.values == Values::Spread ? 3001 : 3;
      auto value = static_cast<Wide<T>>(static_cast<int>(random_() % (2 * steps)) - steps) / steps;
      if (trial_.values == Values::NonFinite && random_() % rarity == 0) value = kSpecials[random_() % 6];
      element = narrow<T>(value);
    }
    return buffer;
  }

  void draw_positions() {
    Problem forward = problem_;
    forward.op = Op::MaxPoolWithPositions;
    const Buffer<T> x = draw(x_count_);
    const Buffer<T> y(y_count_, false);
    run_general(forward,
                {x.data(), nullptr, nullptr, nullptr, y.data(), nullptr, positions_.data(), nullptr});
    if (random_() % 16 == 0) positions_[random_() % y_count_] = kNoPosition;
    if (trial_.stray) {
      const int64_t taps = problem_.axes[0].kernel * problem_.axes[1].kernel * problem_.axes[2].kernel;
      positions_[random_() % y_count_] =
          static_cast<uint8_t>(random_() % (random_() % 4 == 0 ? 256 : taps + 1));
    }
  }

  void draw_indices() {
    const int64_t step = problem_.channels_last ? problem_.channels : 1;
    for (int64_t at = 0; at < y_count_; ++at) {
      const int64_t cell = random_() % problem_.x_plane;
      indices_[at] = (at / step / problem_.y_plane * problem_.x_plane + cell) * step + at % step;
    }
    if (trial_.stray) {
      int64_t& index = indices_[random_() % y_count_];
      const int64_t strays[] = {-1,
                                0,
                                index + 1,
                                x_count_ - 1,
                                x_count_,
                                index + (int64_t{1} << 32),
                                std::numeric_limits<int64_t>::min(),
                                std::numeric_limits<int64_t>::max()};
      index = strays[random_() % 8];
    }
  }

  static bool run_general(const Problem& problem, const Tensors& all) {
    try {
      Runner(std::nullopt).run(problem, all, BackwardsExecutor());
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  // Backwards, so that a task which spills into the next one's output is not covered up by it.
  bool run_pieces_backwards(const Plan& plan, const Tensors& all) const {
    const Work work = plan.work();
    const int64_t step = std::max<int64_t>(work.grain, 1) * static_cast<int64_t>(1 + trial_.seed % 3);
    for (int64_t begin = (work.units - 1) / step * step; begin >= 0; begin -= step) {
      if (!run_task(plan, all, {begin, std::min(begin + step, work.units)}, 0x7b)) return false;
    }
    return true;
  }

  // A tile may take in several images, so both batches are larger than any tile.
  void check_scratch(fast::Isa isa) const {
    const auto scratch_for = [&](int64_t batch) {
      Problem larger = problem_;
      larger.batch = batch;
      const std::unique_ptr<Plan> plan(fast::plan(larger, isa));
      return plan ? plan->work().scratch_bytes : 0;
    };
    if (scratch_for(1 << 20) > scratch_for(1 << 16)) disagree("scratch grows with the batch");
  }

  // The sum of each result's terms without their signs, which bounds its rounding error in any order.
  void sum_magnitudes(const Results& bounds) const {
    const Buffer<T>& terms = is_gradient(problem_.op) ? dy_ : x_;
    const Buffer<T> magnitudes(terms.size(), false);
    std::transform(terms.begin(), terms.end(), magnitudes.begin(),
                   [](T t) { return narrow<T>(std::abs(widen(t))); });
    run_general(problem_, is_gradient(problem_.op) ? tensors(x_, magnitudes, bounds)
                                                   : tensors(magnitudes, dy_, bounds));
  }

  void check(const std::string& name, const Results& actual, const Results& expected,
             const Results& bounds) const {
    if (!(actual.positions == expected.positions)) disagree(name + ": other positions");
    if (!(actual.indices == expected.indices)) disagree(name + ": other indices");
    constexpr double kSumError = std::is_same_v<T, double> ? 1e-13 : 1e-5;
    constexpr double kLastBit = std::is_same_v<T, Float16>    ? 0x1p-10
                                : std::is_same_v<T, BFloat16> ? 0x1p-7
                                                              : 0;
    constexpr double kSubnormal = std::is_same_v<T, Float16> ? 0x1p-24 : 0;
    for (int64_t i = 0; i < expected.values.size(); ++i) {
      const double got = widen(actual.values[i]);
      const double wanted = widen(expected.values[i]);
      if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
      const double slack = kSumError * widen(bounds.values[i]) + kLastBit * std::abs(wanted) + kSubnormal;
      if (selects() || !std::isfinite(got) || !std::isfinite(wanted) || std::abs(got - wanted) > slack) {
        disagree(name + ": element " + text(i) + " is " + std::to_string(got) + ", expected " +
                 std::to_string(wanted));
      }
    }
  }

  [[noreturn]] void disagree(const std::string& how) const {
    std::fprintf(stderr, "%s\n  %s\n", describe(trial_).c_str(), how.c_str());
    std::abort();
  }

  const Trial& trial_;
  const Problem problem_;
  const int64_t x_count_;
  const int64_t y_count_;
  std::minstd_rand random_;
  const Buffer<T> x_;
  const Buffer<T> dy_;
  const Buffer<uint8_t> positions_;
  const Buffer<int64_t> indices_;
};

Problem problem_of(const Trial& trial) {
  const Geometry geometry(trial.op, trial.attributes);
  if (!is_gradient(trial.op)) return geometry.problem(trial.type, trial.x, std::nullopt);
  Shape dy = trial.dy;
  if (has_window(trial.op) && geometry.spatial_rank() == trial.x.rank - 2) {
    dy = trial.x;
    int64_t* sizes = dy.dims + (geometry.channels_last() ? 1 : 2);
    for (int i = 0; i < geometry.spatial_rank(); ++i) sizes[i] = geometry.axis(i, sizes[i]).output;
  }
  return geometry.problem(trial.type, trial.x, dy);
}

// Taps visited by the general kernel, roughly.
double cost(const Problem& problem) {
  double taps = static_cast<double>(problem.batch * problem.channels * problem.y_plane);
  for (const Axis& axis : problem.axes) taps *= static_cast<double>(std::min(axis.kernel, axis.size));
  return taps;
}

}  // namespace

Outcome run_trial(const Trial& trial, int64_t most_elements) {
  Problem problem;
  try {
    problem = problem_of(trial);
  } catch (const Error&) {
    return {true, false, 0};
  }
  const int64_t elements = problem.batch * problem.channels * std::max(problem.x_plane, problem.y_plane);
  if (elements > most_elements || cost(problem) > 32.0 * static_cast<double>(most_elements)) return {};
  switch (trial.type) {
    case ElementType::Float32: return {false, true, Comparison<float>(trial, problem).run()};
    case ElementType::Float64: return {false, true, Comparison<double>(trial, problem).run()};
    case ElementType::Float16: return {false, true, Comparison<Float16>(trial, problem).run()};
    case ElementType::BFloat16: return {false, true, Comparison<BFloat16>(trial, problem).run()};
  }
  return {};
}

}  // namespace poolgrad::test
