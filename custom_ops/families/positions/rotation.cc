// Rotation: Y = X * Cos + (X with the halves of each row swapped) * Sin.
#include "core/operator.h"
#include "families/positions/problem.h"

namespace poolgrad::positions {

POOLGRAD_DECLARE_BUILDS(rotated_rows, Rotation)

namespace {

void rotate_row(int64_t half, const float* x, const float* cos, const float* sin, float* y) {
  for (int64_t i = 0, j = half; i < half; ++i, ++j) {
    const float first = x[i], second = x[j];
    y[i] = first * cos[i] + second * sin[i];
    y[j] = second * cos[j] + first * sin[j];
  }
}

Plan* general(const Rotation& problem, const Tuning& tuning) {
  return plan_rotation(problem, tuning, rotate_row);
}

struct Definition {
  explicit Definition(const Attributes& /*attributes*/) {}

  static Rotation check(const Inputs& inputs) {
    const Shape &x = inputs.shapes[0], &table = inputs.shapes[1];
    if (x.size() != 4 || x[3] % 2 != 0) fail("X has shape ", x, ", expected 4 axes and an even width");
    checked_count("X's shape", x);
    check_shape("Sin", inputs.shapes[2], table);
    Rotation problem = {{x[0], x[1], x[2]}, {}, x[3] / 2};
    for (int64_t axis = 2, step = x[3]; axis >= 0; step *= table[axis--]) {
      if (table.size() != 4 || table[3] != x[3] || (table[axis] != 1 && table[axis] != x[axis]))
        fail("Cos has shape ", table, ", expected whole rows that broadcast to ", x);
      problem.steps[axis] = table[axis] == 1 ? 0 : step;
    }
    return problem;
  }

  static Shapes output_shapes(const Inputs& inputs) { return {inputs.shapes[0]}; }
};

[[maybe_unused]] const bool kDefined = define<Definition, Rotation>(
    {"Rotation", {{"X"}, {"Cos"}, {"Sin"}}, {{"Y"}}, {ElementType::Float32}, {}, {{0, 0}}},
    {POOLGRAD_BUILDS(rotated_rows), {"general", {general}}});

}  // namespace

Plan* plan_rotation(const Rotation& problem, const Tuning& tuning, RotateRow rotate) {
  const int64_t rows = problem.sizes[0] * problem.sizes[1] * problem.sizes[2], width = 2 * problem.half;
  const Split split(rows, 8 * rows * width, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t row = split.of(task).begin; row < split.of(task).end; ++row) {
        const int64_t outer = row / problem.sizes[2];
        const int64_t at = outer / problem.sizes[1] * problem.steps[0] +
                           outer % problem.sizes[1] * problem.steps[1] +
                           row % problem.sizes[2] * problem.steps[2];
        rotate(problem.half, call.input<float>(0) + row * width, call.input<float>(1) + at,
               call.input<float>(2) + at, call.output<float>(0) + row * width);
      }
    });
    return true;
  });
}

}  // namespace poolgrad::positions
