// Rearrange: Pad with zeros, where a negative pad cuts, and then Transpose.
#include <algorithm>
#include <numeric>

#include "core/operator.h"
#include "core/window.h"
#include "families/rearranging/problem.h"

namespace poolgrad::rearranging {

POOLGRAD_DECLARE_BUILDS(blocks, Rearrangement)

namespace {

Range within(Range range, Range bounds) {
  const int64_t begin = std::clamp(range.begin, bounds.begin, bounds.end);
  return {begin, std::clamp(range.end, begin, bounds.end)};
}

// Writes a part of one plane. `x` is the plane's first filled cell, or null if it has none.
void write_tile(const Course& down, const Course& across, Range rows, Range columns, const float* x, float* y,
                CopyBlock copy) {
  const Range full_rows = within(x ? down.filled : Range{}, rows), full = within(across.filled, columns);
  const bool is_full = length(full_rows) == length(rows) && length(full) == length(columns);
  for (int64_t row = rows.begin; row < rows.end && !is_full; ++row) {
    float* const line = y + row * down.y_stride;
    const Range spared =
        row >= full_rows.begin && row < full_rows.end ? full : Range{columns.end, columns.end};
    std::fill(line + columns.begin, line + spared.begin, 0.0F);
    std::fill(line + spared.end, line + columns.end, 0.0F);
  }
  if (length(full_rows) == 0 || length(full) == 0) return;
  copy({length(full_rows), length(full), down.x_stride, across.x_stride, down.y_stride},
       x + (full_rows.begin - down.filled.begin) * down.x_stride +
           (full.begin - across.filled.begin) * across.x_stride,
       y + full_rows.begin * down.y_stride + full.begin);
}

Plan* general(const Rearrangement& problem, const Tuning& tuning) {
  return plan_rearrangement(problem, tuning, [](const Block& block, const float* from, float* to) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int64_t column = 0; column < block.columns; ++column)
        to[row * block.to_pitch + column] = from[row * block.row_stride + column * block.column_stride];
    }
  });
}

class Rearrange {
 public:
  explicit Rearrange(const Attributes& attributes)
      : order_(std::get<Integers>(attributes.find("perm")->value)) {
    Integers axes(order_.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (axes.empty() || axes.size() > kMostAxes ||
        !std::is_permutation(axes.begin(), axes.end(), order_.begin()))
      fail("perm is ", order_, ", expected an order of 1 to ", kMostAxes, " axes");
    pads_ = std::get<Integers>(attributes.find("pads")->value).empty()
                ? Integers(2 * order_.size())
                : attributes.integers("pads", 2 * rank(), -kMaxAttribute);
  }

  Rearrangement check(const Inputs& inputs) const {
    const Shape& x = inputs.shapes[0];
    checked_count("X's shape", x);
    const Shape y = output_shapes(inputs)[0];
    checked_count("Y's shape", y);
    Rearrangement problem{};
    for (int place = 0; place < rank(); ++place) {
      const int64_t axis = order_[place], begin = pads_[axis], end = pads_[rank() + axis];
      const Course course{
          y[place], {max(begin, 0), y[place] - max(end, 0)}, stride_of(x, axis), stride_of(y, place)};
      problem.first -= min(begin, 0) * course.x_stride;
      append(problem, course);
    }
    for (; problem.depth < 2; ++problem.depth) {
      problem.courses[1] = problem.courses[0];
      problem.courses[0] = {1, {0, 1}, 1, 1};
    }
    Course* const last = problem.courses + problem.depth - 1;
    Course* const dense =
        std::find_if(problem.courses, last, [](const Course& c) { return c.x_stride == 1; });
    if (last->x_stride != 1 && dense != last) std::rotate(dense, dense + 1, last);
    return problem;
  }

  Shapes output_shapes(const Inputs& inputs) const {
    const Shape& x = inputs.shapes[0];
    if (rank_of(x) != rank()) fail("X has rank ", rank_of(x), ", expected ", rank(), " as perm");
    Shape y;
    for (const int64_t axis : order_) {
      const int64_t begin = pads_[axis], end = pads_[rank() + axis], size = x[axis];
      if (size >= 0 && (size > kMaxElements || size + min(begin, 0) + min(end, 0) < 0))
        fail("X has shape ", x, ", expected one that the pads ", pads_, " fit");
      y.push_back(size >= 0 ? size + begin + end : begin + end == 0 ? size : kUnknown);
    }
    return {y};
  }

 private:
  int rank() const { return rank_of(order_); }

  static int64_t stride_of(const Shape& shape, int64_t axis) {
    return std::accumulate(shape.begin() + axis + 1, shape.end(), int64_t{1}, std::multiplies<>());
  }

  // Joins two courses where the outer one steps over just the inner one.
  static void append(Rearrangement& problem, const Course& inner) {
    const bool is_full = length(inner.filled) == inner.size;
    if (is_full && inner.size == 1) return;
    Course* const outer = problem.depth > 0 ? &problem.courses[problem.depth - 1] : nullptr;
    if (outer && is_full && outer->x_stride == inner.x_stride * inner.size) {
      const Range filled = {outer->filled.begin * inner.size, outer->filled.end * inner.size};
      *outer = {outer->size * inner.size, filled, inner.x_stride, inner.y_stride};
    } else {
      problem.courses[problem.depth++] = inner;
    }
  }

  Integers order_, pads_;
};

[[maybe_unused]] const bool kDefined = define<Rearrange, Rearrangement>(
    {"Rearrange", {{"X"}}, {{"Y"}}, {ElementType::Float32}, {{"perm", Integers{}}, {"pads", Integers{}}}},
    {POOLGRAD_BUILDS(blocks), {"general", {general}}});

}  // namespace

Plan* plan_rearrangement(const Rearrangement& problem, const Tuning& tuning, CopyBlock copy) {
  constexpr int64_t kTransposedSide = 64;
  const int outer = problem.depth - 2;
  const Course down = problem.courses[outer], across = problem.courses[outer + 1];
  const int64_t items = tuning.tile_bytes / int64_t{sizeof(float)};
  const int64_t width =
      min(across.size, across.x_stride == 1 ? items : max(kTransposedSide, items / down.size));
  const int64_t height =
      min(down.size, round_up(ceil_div(items, width), across.x_stride == 1 ? 1 : kInLine<float>));
  int64_t planes = 1;
  for (int i = 0; i < outer; ++i) planes *= problem.courses[i].size;
  const int64_t strips = ceil_div(across.size, width), tiles = strips * ceil_div(down.size, height);
  const Split split(planes * tiles, planes * down.size * across.size * 2 * int64_t{sizeof(float)}, tuning);

  return plan_of([=](const Call& call) {
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit) {
        int64_t plane = unit / tiles, x_offset = problem.first, y_offset = 0;
        bool is_filled = length(down.filled) > 0 && length(across.filled) > 0;
        for (int i = outer - 1; i >= 0; --i) {
          const Course& course = problem.courses[i];
          const int64_t index = i == 0 ? plane : plane % course.size;
          plane = i == 0 ? 0 : plane / course.size;
          is_filled = is_filled && index >= course.filled.begin && index < course.filled.end;
          x_offset += is_filled ? (index - course.filled.begin) * course.x_stride : 0;
          y_offset += index * course.y_stride;
        }
        const int64_t row = unit % tiles / strips * height, column = unit % tiles % strips * width;
        write_tile(
            down, across, {row, min(down.size, row + height)}, {column, min(across.size, column + width)},
            is_filled ? call.input<float>(0) + x_offset : nullptr, call.output<float>(0) + y_offset, copy);
      }
    });
    return true;
  });
}

}  // namespace poolgrad::rearranging
