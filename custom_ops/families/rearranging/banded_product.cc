// BandedProduct: MatMul of a matrix and a stack of them, which skips the zeros at the ends of W's rows.
#include "core/operator.h"
#include "families/rearranging/problem.h"

namespace poolgrad::rearranging {

POOLGRAD_DECLARE_BUILDS(bands, Product)

namespace {

Plan* general(const Product& problem, const Tuning& tuning) {
  const auto mix = [](const float* weights, int64_t count, const float* from, int64_t columns, float* to) {
    for (int64_t column = 0; column < columns; ++column) {
      double sum = 0;
      for (int64_t i = 0; i < count; ++i) sum += double{weights[i]} * from[i * columns + column];
      to[column] = static_cast<float>(sum);
    }
  };
  return plan_product(problem, tuning, mix);
}

struct BandedProduct {
  explicit BandedProduct(const Attributes& /*attributes*/) {}

  static Product check(const Inputs& inputs) {
    const Shape &w = inputs.shapes[0], &x = inputs.shapes[1], y = output_shapes(inputs)[0];
    check_shape("W", w, {y[1], x[1]});
    checked_count("W's shape", w);
    checked_count("X's shape", x);
    checked_count("Y's shape", y);
    return {x[0], w[0], w[1], x[2]};
  }

  static Shapes output_shapes(const Inputs& inputs) {
    const Shape &w = inputs.shapes[0], &x = inputs.shapes[1];
    if (w.size() != 2 || x.size() != 3)
      fail("W and X have ranks ", rank_of(w), " and ", rank_of(x), ", expected 2 and 3");
    return {{x[0], w[0], x[2]}};
  }
};

[[maybe_unused]] const bool kDefined =
    define<BandedProduct, Product>({"BandedProduct", {{"W"}, {"X"}}, {{"Y"}}, {ElementType::Float32}, {}},
                                   {POOLGRAD_BUILDS(bands), {"general", {general}}});

}  // namespace

Plan* plan_product(const Product& problem, const Tuning& tuning, MixRows mix) {
  const int64_t items = problem.batch * (problem.rows + problem.depth) * problem.columns;
  const Split split(problem.batch * problem.rows, items * int64_t{sizeof(float)}, tuning);
  const Split search(problem.rows, problem.rows * problem.depth * int64_t{sizeof(float)}, tuning);
  return plan_of([=](const Call& call) {
    const Scratch scratch(problem.rows * int64_t{sizeof(Range)});
    auto* const bands = scratch.as<Range>();
    call.parallel(search.tasks, [&](int64_t task) {
      for (int64_t row = search.of(task).begin; row < search.of(task).end; ++row) {
        const float* const weights = call.input<float>(0) + row * problem.depth;
        Range band{0, problem.depth};
        while (length(band) > 0 && weights[band.end - 1] == 0) --band.end;
        while (length(band) > 0 && weights[band.begin] == 0) ++band.begin;
        bands[row] = band;
      }
    });
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit) {
        const int64_t image = unit / problem.rows, row = unit % problem.rows;
        const Range band = bands[row];
        mix(call.input<float>(0) + row * problem.depth + band.begin, length(band),
            call.input<float>(1) + (image * problem.depth + band.begin) * problem.columns, problem.columns,
            call.output<float>(0) + unit * problem.columns);
      }
    });
    return true;
  });
}

}  // namespace poolgrad::rearranging
