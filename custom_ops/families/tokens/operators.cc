// CrossEntropy, which gives its gradient along with its losses, and EmbeddingGrad.
// SparseEmbeddingGrad gives only the rows of dX that the indices name, and their numbers in ascending order.
// As that may be one for each index, it fills up with rows of zeros, which repeat the last number.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/operator.h"
#include "families/tokens/problem.h"

namespace poolgrad::tokens {

POOLGRAD_DECLARE_BUILDS(softmax_rows, Classes)
POOLGRAD_DECLARE_BUILDS(table_rows, Lookups)

namespace {

constexpr int64_t kRowsAtOnce = 16;

void serve_rows(int64_t classes, const Call& call, Range rows, WriteSoftmax write) {
  const float *const logits = call.input<float>(0) + rows.begin * classes, *const shares =
                                                                               call.input<float>(2) +
                                                                               rows.begin;
  const int64_t* const labels = call.input<int64_t>(1) + rows.begin;
  float *const losses = call.output<float>(0) + rows.begin, *const gradients =
                                                                call.output<float>(1) + rows.begin * classes;
  float labelled[kRowsAtOnce] = {};
  for (int64_t row = 0; row < length(rows); ++row) {
    if (shares[row] == 0) continue;
    if (labels[row] < 0 || labels[row] >= classes) {
      fail("labels holds ", labels[row], " in row ", rows.begin + row,
           ", which is out of range: expected 0 to ", classes - 1);
    }
    labelled[row] = logits[row * classes + labels[row]];
  }
  Softmax found[kRowsAtOnce];
  write({length(rows), classes}, logits, shares, gradients, found);
  for (int64_t row = 0; row < length(rows); ++row) {
    if (shares[row] == 0) {
      losses[row] = 0;
      std::fill_n(gradients + row * classes, classes, 0.0F);
    } else {
      losses[row] = found[row].largest - labelled[row] + std::log(found[row].sum);
      gradients[row * classes + labels[row]] -= shares[row];
    }
  }
}

Plan* general_cross_entropy(const Classes& problem, const Tuning& tuning) {
  return plan_cross_entropy(problem, tuning, write_softmax);
}

struct CrossEntropy {
  explicit CrossEntropy(const Attributes& /*attributes*/) {}

  static const Shape& checked_logits(const Inputs& inputs) {
    const Shape& logits = inputs.shapes[0];
    if (logits.size() != 2) fail("Logits has rank ", rank_of(logits), ", expected 2: rows and classes");
    return logits;
  }

  static Classes check(const Inputs& inputs) {
    const Shape& logits = checked_logits(inputs);
    checked_count("Logits' shape", logits);
    check_shape("labels", inputs.shapes[1], {logits[0]});
    check_shape("shares", inputs.shapes[2], {logits[0]});
    return {logits[0], logits[1]};
  }

  static Shapes output_shapes(const Inputs& inputs) {
    return {{checked_logits(inputs)[0]}, inputs.shapes[0]};
  }
};

void sum_rows(const SortedLookups& lookups, Range rows, const float* dy, float* dx) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = 0; column < lookups.width; ++column) {
      float sum = 0;
      for (int64_t i = lookups.starts[row]; i < lookups.starts[row + 1]; ++i)
        sum += dy[lookups.order[i] * lookups.width + column];
      dx[row * lookups.width + column] = sum;
    }
  }
}

void check_indices(const Lookups& problem, const int64_t* indices) {
  for (int64_t i = 0; i < problem.count; ++i) {
    if (indices[i] < -problem.rows || indices[i] >= problem.rows) {
      fail("indices holds ", indices[i], " at offset ", i, ", which is out of range: expected ",
           -problem.rows, " to ", problem.rows - 1);
    }
  }
}

// Lists each named row once, in time that does not grow with the table. There are so many `places` in `rows`.
void list_lookups(const Lookups& problem, const int64_t* indices, int64_t places, int64_t* starts,
                  int64_t* order, int64_t* rows) {
  const auto row_of = [&](int64_t i) { return indices[i] < 0 ? indices[i] + problem.rows : indices[i]; };
  std::iota(order, order + problem.count, 0);
  std::sort(order, order + problem.count,
            [&](int64_t a, int64_t b) { return std::pair(row_of(a), a) < std::pair(row_of(b), b); });
  int64_t listed = 0;
  for (int64_t i = 0; i < problem.count; ++i) {
    if (listed > 0 && rows[listed - 1] == row_of(order[i])) continue;
    starts[listed] = i;
    rows[listed++] = row_of(order[i]);
  }
  std::fill(starts + listed, starts + places + 1, problem.count);
  std::fill(rows + listed, rows + places, listed > 0 ? rows[listed - 1] : 0);
}

// A counting sort. `starts` has two more places than the table has rows.
void sort_lookups(const Lookups& problem, const int64_t* indices, int64_t* starts, int64_t* order) {
  const auto row_of = [&](int64_t i) { return indices[i] < 0 ? indices[i] + problem.rows : indices[i]; };
  std::fill_n(starts, problem.rows + 2, 0);
  for (int64_t i = 0; i < problem.count; ++i) ++starts[row_of(i) + 2];
  for (int64_t row = 0; row < problem.rows; ++row) starts[row + 2] += starts[row + 1];
  for (int64_t i = 0; i < problem.count; ++i) order[starts[row_of(i) + 1]++] = i;
}

Plan* general_embedding_grad(const Lookups& problem, const Tuning& tuning) {
  return plan_embedding_grad(problem, tuning, sum_rows);
}

struct EmbeddingGrad {
  explicit EmbeddingGrad(const Attributes& /*attributes*/) {}

  static Lookups check(const Inputs& inputs) {
    const Shape& table = inputs.sizes[2];
    if (table.size() != 2) fail("x_shape is ", table, ", expected 2 sizes: rows and width");
    if (checked_count("x_shape", table) == 0 && table[1] > 0 &&
        checked_count("indices", inputs.shapes[1]) > 0) {
      fail("x_shape is ", table, ", expected a row for the indices to name");
    }
    Shape dy = inputs.shapes[1];
    dy.push_back(table[1]);
    check_shape("dY", inputs.shapes[0], dy);
    checked_count("dY's shape", dy);
    return {checked_count("indices", inputs.shapes[1]), table[0], table[1]};
  }

  static Shapes output_shapes(const Inputs& inputs) {
    if (!inputs.sizes[2].empty()) return {inputs.sizes[2]};
    return {{kUnknown, inputs.shapes[0].empty() ? kUnknown : inputs.shapes[0].back()}};
  }
};

struct SparseEmbeddingGrad : EmbeddingGrad {
  using EmbeddingGrad::EmbeddingGrad;

  static Lookups check(const Inputs& inputs) {
    Lookups problem = EmbeddingGrad::check(inputs);
    problem.is_sparse = true;
    return problem;
  }

  static Shapes output_shapes(const Inputs& inputs) {
    const int64_t width = EmbeddingGrad::output_shapes(inputs)[0].back();
    const int64_t places = inputs.sizes[2].empty() ? kUnknown : min(check(inputs).count, check(inputs).rows);
    return {{places, width}, {places}};
  }
};

[[maybe_unused]] const bool kCrossEntropyDefined =
    define<CrossEntropy, Classes>({"CrossEntropy",
                                   {{"Logits"}, {"labels", ElementType::Int64}, {"shares"}},
                                   {{"losses"}, {"dLogits"}},
                                   {ElementType::Float32},
                                   {},
                                   {{0, 1}}},
                                  {POOLGRAD_BUILDS(softmax_rows), {"general", {general_cross_entropy}}});

[[maybe_unused]] const bool kEmbeddingGradDefined = define<EmbeddingGrad, Lookups>(
    {"EmbeddingGrad",
     {{"dY"}, {"indices", ElementType::Int64}, {"x_shape", ElementType::Int64, true}},
     {{"dX"}},
     {ElementType::Float32},
     {}},
    {POOLGRAD_BUILDS(table_rows), {"general", {general_embedding_grad}}});

[[maybe_unused]] const bool kSparseEmbeddingGradDefined = define<SparseEmbeddingGrad, Lookups>(
    {"SparseEmbeddingGrad",
     {{"dY"}, {"indices", ElementType::Int64}, {"x_shape", ElementType::Int64, true}},
     {{"dRows"}, {"rows", ElementType::Int64}},
     {ElementType::Float32},
     {}},
    {POOLGRAD_BUILDS(table_rows), {"general", {general_embedding_grad}}});

}  // namespace

void write_softmax(Classes some, const float* logits, const float* shares, float* to, Softmax* found) {
  const int64_t classes = some.classes;
  for (int64_t row = 0; row < some.rows; ++row, logits += classes, to += classes) {
    if (shares[row] == 0) continue;
    Softmax& softmax = found[row] = {*std::max_element(logits, logits + classes), 0};
    for (int64_t i = 0; i < classes; ++i) softmax.sum += std::exp(logits[i] - softmax.largest);
    for (int64_t i = 0; i < classes; ++i)
      to[i] = std::exp(logits[i] - softmax.largest) / softmax.sum * shares[row];
  }
}

Plan* plan_cross_entropy(const Classes& problem, const Tuning& tuning, WriteSoftmax write) {
  const Split split(problem.rows, 8 * problem.rows * (problem.classes + 4), tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      const Range rows = split.of(task);
      for (int64_t row = rows.begin; row < rows.end; row += kRowsAtOnce)
        serve_rows(problem.classes, call, {row, min(rows.end, row + kRowsAtOnce)}, write);
    });
    return true;
  });
}

// A task owns some rows of the table, so no sum depends on the threads.
Plan* plan_embedding_grad(const Lookups& problem, const Tuning& tuning, SumRows sum) {
  const int64_t rows = problem.is_sparse ? min(problem.count, problem.rows) : problem.rows;
  const Split split(rows, 4 * (rows + problem.count) * problem.width, tuning);
  const bool leaves_cache = 4 * rows * problem.width >= tuning.stream_bytes;
  return plan_of([=](const Call& call) {
    const Scratch scratch(8 * (rows + 2 + problem.count));
    int64_t *const starts = scratch.as<int64_t>(), *const order = starts + rows + 2;
    check_indices(problem, call.input<int64_t>(1));
    if (problem.is_sparse) {
      list_lookups(problem, call.input<int64_t>(1), rows, starts, order, call.output<int64_t>(1));
    } else {
      sort_lookups(problem, call.input<int64_t>(1), starts, order);
    }
    call.parallel(split.tasks, [&](int64_t task) {
      sum({starts, order, problem.width, leaves_cache}, split.of(task), call.input<float>(0),
          call.output<float>(0));
    });
    return true;
  });
}

}  // namespace poolgrad::tokens
