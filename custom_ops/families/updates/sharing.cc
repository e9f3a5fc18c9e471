#include "families/updates/sharing.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace poolgrad::updates {
namespace {

// Cuts tensors into pieces, and deals neighbouring pieces to tasks. A large tensor then serves many tasks,
// and many small ones share one. Where a tensor is cut depends on its size alone.
class Pieces {
 public:
  struct Piece {
    int64_t tensor;
    Range items;
  };

  // Each item stands for so many `bytes`.
  Pieces(const Problem& problem, int64_t bytes, const Tuning& tuning) {
    constexpr int64_t kLine = kInLine<float>;
    int64_t tensor = 0, dealt = 0;
    for (const Problem::Tensor& each : problem.tensors) {
      const Split lines(ceil_div(each.count, kLine), each.count * bytes, tuning);
      for (int64_t part = 0; part < lines.tasks; ++part) {
        const Range items{lines.of(part).begin * kLine, min(each.count, lines.of(part).end * kLine)};
        pieces_.push_back({tensor, items});
        dealt += (items.end - items.begin) * bytes;
        if (dealt < tuning.task_bytes) continue;
        starts_.push_back(count());
        dealt = 0;
      }
      ++tensor;
    }
    if (dealt > 0 && starts_.size() > 1) starts_.pop_back();  // What is left is not worth a task.
    if (dealt > 0) starts_.push_back(count());
  }

  int64_t count() const { return static_cast<int64_t>(pieces_.size()); }
  const Piece& operator[](int64_t index) const { return pieces_[index]; }

  template <class Body>
  void for_each(const Call& call, const Body& body) const {
    if (pieces_.empty()) return;
    call.parallel(static_cast<int64_t>(starts_.size()) - 1, [&](int64_t task) {
      for (int64_t index = starts_[task]; index < starts_[task + 1]; ++index) body(index);
    });
  }

 private:
  std::vector<Piece> pieces_;
  std::vector<int64_t> starts_{0};
};

// The outputs stand for W and for the moments, which come after dW.
void keep(const Weight& weight, int outputs, Range items) {
  for (int i = 0; i < outputs; ++i) {
    const float* old = weight.inputs[i == 0 ? 0 : i + 1];
    if (old == weight.outputs[i] || (i > 0 && !weight.has_moments)) continue;
    std::memcpy(weight.outputs[i] + items.begin, old + items.begin,
                (items.end - items.begin) * sizeof(float));
  }
}

// Steps through a table whose gradient is 0 but in the listed rows. A row that is listed again is passed
// over.
void step_by_rows(const Problem& problem, const int64_t* rows, const Weight& whole, Range items, Step step) {
  const auto step_span = [&](int64_t begin, int64_t end, const float* gradient) {
    if (begin >= end) return;
    const float* inputs[kMostInputs] = {};
    float* outputs[kMostOutputs] = {};
    std::copy_n(whole.inputs, problem.inputs, inputs);
    for (int i = 0; i < (whole.has_moments ? problem.outputs : 1); ++i) {
      inputs[i == 0 ? 0 : i + 1] += begin;
      outputs[i] = whole.outputs[i] + begin;
    }
    inputs[1] = gradient;
    step({inputs, outputs, whole.factor, whole.has_moments}, {0, end - begin});
  };
  const int64_t width = problem.width;
  int64_t done = items.begin;
  for (int64_t i = std::lower_bound(rows, rows + problem.rows, done / width) - rows; i < problem.rows; ++i) {
    const int64_t first = rows[i] * width, begin = max(done, first), end = min(items.end, first + width);
    if (begin >= items.end) break;
    step_span(done, begin, nullptr);
    step_span(begin, end, whole.inputs[1] + i * width + (begin - first));
    done = end;
  }
  step_span(done, items.end, nullptr);
}

void check_rows(const Problem& problem, const int64_t* rows) {
  const int64_t count = problem.tensors[0].count / problem.width;
  for (int64_t i = 0; i < problem.rows; ++i) {
    if (rows[i] < (i == 0 ? 0 : rows[i - 1]) || rows[i] >= count)
      fail("rows holds ", rows[i], " at offset ", i, ", expected ascending numbers from 0 to ", count - 1);
  }
}

}  // namespace

Plan* plan_update(const Problem& problem, const Tuning& tuning, Step step) {
  const Pieces pieces(problem, 4 * sizeof(float), tuning);
  return plan_of([=](const Call& call) {
    const bool is_taken = problem.leading == 0 || *call.input<uint8_t>(0) != 0;
    const float factor = problem.leading == 0 ? 1 : *call.input<float>(1);
    if (problem.rows >= 0) check_rows(problem, call.input<int64_t>(2));
    pieces.for_each(call, [&](int64_t index) {
      const auto tensor = static_cast<int>(pieces[index].tensor);
      const float* inputs[kMostInputs] = {};
      float* outputs[kMostOutputs] = {};
      for (int i = 0; i < problem.inputs; ++i)
        inputs[i] = call.input<float>(problem.leading + tensor * problem.inputs + i);
      for (int i = 0; i < problem.outputs; ++i) outputs[i] = call.output<float>(tensor * problem.outputs + i);
      const Weight weight{inputs, outputs, factor, problem.tensors[tensor].has_moments};
      if (is_taken && problem.rows >= 0) {
        step_by_rows(problem, call.input<int64_t>(2), weight, pieces[index].items, step);
      } else if (is_taken) {
        step(weight, pieces[index].items);
      } else {
        keep(weight, problem.outputs, pieces[index].items);
      }
    });
    return true;
  });
}

// The norm of the tensors' own norms, so that a tensor's norm may stand in for it without changing a bit.
Plan* plan_norm(const Problem& problem, const Tuning& tuning, SumOfSquares sum_of_squares) {
  const Pieces pieces(problem, sizeof(float), tuning);
  const auto tensors = static_cast<int64_t>(problem.tensors.size());
  return plan_of([=](const Call& call) {
    const Scratch for_sums(max(1, pieces.count()) * int64_t{sizeof(double)});
    const Scratch for_norms(tensors * int64_t{sizeof(float)});
    auto* sums = for_sums.as<double>();
    auto* norms = for_norms.as<float>();
    pieces.for_each(call, [&](int64_t index) {
      sums[index] =
          sum_of_squares(call.input<float>(static_cast<int>(pieces[index].tensor)), pieces[index].items);
    });
    for (int64_t tensor = 0, index = 0; tensor < tensors; ++tensor) {
      double sum = 0;
      while (index < pieces.count() && pieces[index].tensor == tensor) sum += sums[index++];
      norms[tensor] = static_cast<float>(std::sqrt(sum));
    }
    *call.output<float>(0) = static_cast<float>(std::sqrt(sum_of_squares(norms, {0, tensors})));
    return true;
  });
}

}  // namespace poolgrad::updates
