// GatheredProduct and its gradient: Y[n, i, j] = scale * X[n, i] . Table[n, indices[i, j]].
#include <algorithm>

#include "core/operator.h"
#include "families/positions/problem.h"

namespace poolgrad::positions {

POOLGRAD_DECLARE_BUILDS(bands, Gathering)
POOLGRAD_DECLARE_BUILDS(bands_backward, Gathering)

namespace {

// Calls visit(offset in X, offset in Table, offset in Y) for each product, all from one matrix's start.
template <class Visit>
void for_each_product(const Gathering& problem, const int64_t* indices, const Visit& visit) {
  for (int64_t i = 0; i < problem.rows * problem.columns; ++i) {
    const int64_t index = indices[i], row = i / problem.columns;
    if (index < -problem.table_rows || index >= problem.table_rows) {
      fail("indices holds ", index, " at offset ", i, ", which is out of range: expected ",
           -problem.table_rows, " to ", problem.table_rows - 1);
    }
    visit(row * problem.width, (index < 0 ? index + problem.table_rows : index) * problem.width,
          problem.cell(row, i % problem.columns));
  }
}

void multiply(const Gathering& problem, const Call& call, int64_t n) {
  const float* const x = call.input<float>(0) + n * problem.rows * problem.width;
  const float* const table = call.input<float>(1) + n * problem.table_rows * problem.width;
  for_each_product(problem, call.input<int64_t>(2), [&](int64_t own, int64_t other, int64_t cell) {
    double sum = 0;
    for (int64_t i = 0; i < problem.width; ++i) sum += double{x[own + i]} * table[other + i];
    call.output<float>(0)[n * problem.rows * problem.columns + cell] =
        static_cast<float>(problem.scale * sum);
  });
}

void pass_back(const Gathering& problem, const Call& call, int64_t n) {
  const int64_t in_x = problem.rows * problem.width, in_table = problem.table_rows * problem.width;
  const float *const x = call.input<float>(0) + n * in_x, *const table = call.input<float>(1) + n * in_table;
  std::vector<double> dx(in_x), d_table(in_table);
  for_each_product(problem, call.input<int64_t>(2), [&](int64_t own, int64_t other, int64_t cell) {
    const double dy = double{problem.scale} * call.input<float>(3)[n * problem.rows * problem.columns + cell];
    for (int64_t i = 0; i < problem.width; ++i) {
      dx[own + i] += dy * table[other + i];
      d_table[other + i] += dy * x[own + i];
    }
  });
  std::copy(dx.begin(), dx.end(), call.output<float>(0) + n * in_x);
  std::copy(d_table.begin(), d_table.end(), call.output<float>(1) + n * in_table);
}

template <void (*Serve)(const Gathering&, const Call&, int64_t)>
Plan* general(const Gathering& problem, const Tuning& tuning) {
  const Split split(problem.count, 64 * problem.count * problem.rows * problem.columns, tuning);
  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t n = split.of(task).begin; n < split.of(task).end; ++n) Serve(problem, call, n);
    });
    return true;
  });
}

class GatheredProduct {
 public:
  explicit GatheredProduct(const Attributes& attributes)
      : scale_(attributes.real("scale")), transposed_(attributes.flag("transposed")) {}

  Gathering check(const Inputs& inputs) const {
    const Shape y = result_shape(inputs), &x = inputs.shapes[0], &table = inputs.shapes[1];
    check_shape("Table", table, {x[0], table[1], x[2]});
    check_shape("indices", inputs.shapes[2], {x[1], inputs.shapes[2][1]});
    checked_count("X's shape", x);
    checked_count("Table's shape", table);
    if (checked_count("Y's shape", y) > 0 && table[1] == 0)
      fail("Table has shape ", table, ", expected a row for the indices to name");
    if (inputs.shapes.size() > 3) check_shape("dY", inputs.shapes[3], y);
    return {x[0], x[1], inputs.shapes[2][1], table[1], x[2], scale_, transposed_};
  }

  Shapes output_shapes(const Inputs& inputs) const {
    return inputs.shapes.size() > 3 ? Shapes{inputs.shapes[0], inputs.shapes[1]}
                                    : Shapes{result_shape(inputs)};
  }

 private:
  Shape result_shape(const Inputs& inputs) const {
    const Shape &x = inputs.shapes[0], &table = inputs.shapes[1], &indices = inputs.shapes[2];
    if (x.size() != 3 || table.size() != 3 || indices.size() != 2)
      fail("X, Table and indices have shapes ", x, ", ", table, " and ", indices,
           ", expected 3, 3 and 2 axes");
    return {x[0], indices[transposed_ ? 1 : 0], indices[transposed_ ? 0 : 1]};
  }

  float scale_;
  bool transposed_;
};

bool define_gathered_product() {
  const Attributes attributes = {{"scale", 1.0F}, {"transposed", 0}};
  const Port x{"X"}, table{"Table"}, indices{"indices", ElementType::Int64};
  define<GatheredProduct, Gathering>(
      {"GatheredProduct", {x, table, indices}, {{"Y"}}, {ElementType::Float32}, attributes},
      {POOLGRAD_BUILDS(bands), {"general", {general<multiply>}}});
  return define<GatheredProduct, Gathering>(
      {"GatheredProductGrad",
       {x, table, indices, {"dY"}},
       {{"dX"}, {"dTable"}},
       {ElementType::Float32},
       attributes},
      {POOLGRAD_BUILDS(bands_backward), {"general", {general<pass_back>}}});
}

[[maybe_unused]] const bool kDefined = define_gathered_product();

}  // namespace
}  // namespace poolgrad::positions
