// MaxRoiPoolGrad: each bin of a box passes its gradient to its largest cell.
#include <limits>

#include "families/roi/planes.h"

namespace poolgrad::roi {

POOLGRAD_DECLARE_BUILDS(wide_search, Sizes)

namespace {

// The cells under each bin along one side of a box. onnxruntime has this operator in float32 alone, and its
// rounding decides where a bin ends, so the other types follow it.
std::vector<Range> bins_along(float begin, float end, int64_t bins, int64_t cells) {
  const auto origin = static_cast<int64_t>(std::round(begin));
  const int64_t extent = max(static_cast<int64_t>(std::round(end)) - origin + 1, 1);
  const float bin_size = static_cast<float>(extent) / static_cast<float>(bins);
  const auto clipped = [&](float cell) { return min(max(static_cast<int64_t>(cell) + origin, 0), cells); };
  std::vector<Range> ranges(bins);
  for (int64_t bin = 0; bin < bins; ++bin) {
    ranges[bin] = {clipped(std::floor(static_cast<float>(bin) * bin_size)),
                   clipped(std::ceil(static_cast<float>(bin + 1) * bin_size))};
  }
  return ranges;
}

// As in onnxruntime, the search starts from the lowest finite value, and starts afresh after a NaN.
template <class F>
void pass_row(const Sizes& sizes, Range rows, const Range* columns, const F* dy, const F* x, F* sums) {
  for (int64_t bin = 0; bin < sizes.bin_columns; ++bin) {
    F best = std::numeric_limits<F>::lowest();
    int64_t winner = -1;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t cell = row * sizes.width + columns[bin].begin; cell < row * sizes.width + columns[bin].end;
           ++cell) {
        winner = x[cell] <= best ? winner : cell;
        best = std::max(x[cell], best);
      }
    }
    sums[winner] += dy[bin];
  }
}

template <class T, int Lanes>
bool run(const Sizes& sizes, const Tuning& tuning, const Call& call, PassRow<Wide<T>> pass) {
  using Values = Cell<Wide<T>, Lanes>;
  std::vector<Place> places;
  std::vector<std::vector<Range>> rows(sizes.boxes), columns(sizes.boxes);
  for (int64_t box = 0; box < sizes.boxes; ++box) {
    const T* values = call.input<T>(2) + 5 * box;
    const double image = widen(values[0]);  // onnxruntime drops the fraction
    if (!(image > -1 && image < static_cast<double>(sizes.batch)))
      refuse_image(sizes, "rois", decimal(image), box);
    const auto [left, top, right, bottom] = scaled_box<float>(sizes, box, values + 1);
    places.push_back({static_cast<int64_t>(image), static_cast<int64_t>(top), box});
    rows[box] = bins_along(top, bottom, sizes.bin_rows, sizes.height);
    columns[box] = bins_along(left, right, sizes.bin_columns, sizes.width);
  }
  const auto add_row = [&](int64_t box, int64_t row, const Values* dy, const Values* x, Values* sums) {
    pass(sizes, rows[box][row], columns[box].data(), dy->data(), x->data(), sums->data());
  };
  sum_over_boxes<T, Lanes>(sizes, tuning, call, places, true, add_row);
  return true;
}

Plan* general(const Sizes& sizes, const Tuning& tuning) {
  return plan_of([=](const Call& call) {
    return with_real_type(sizes.type,
                          [&](auto zero) { return run<decltype(zero), 1>(sizes, tuning, call, pass_row); });
  });
}

class MaxRoiPoolGrad {
 public:
  explicit MaxRoiPoolGrad(const Attributes& attributes) : spatial_scale_(attributes.real("spatial_scale")) {}

  Sizes check(const Inputs& inputs) const { return checked_sizes(inputs, 5, spatial_scale_); }
  static Shapes output_shapes(const Inputs& inputs) { return {inputs.shapes[1]}; }

 private:
  float spatial_scale_;
};

[[maybe_unused]] const bool kDefined = define<MaxRoiPoolGrad, Sizes>(
    {"MaxRoiPoolGrad", {{"dY"}, {"X"}, {"rois"}}, {{"dX"}}, real_types(), {{"spatial_scale", 1.0F}}},
    {POOLGRAD_BUILDS(wide_search), {"general", {general}}});

}  // namespace

Plan* plan_max_roi_pool_grad(const Sizes& sizes, const Tuning& tuning, PassRow<float> pass) {
  if (sizes.type == ElementType::Float64 || !suits_wide_cells(sizes)) return nullptr;
  return plan_of([=](const Call& call) {
    if (sizes.type == ElementType::Float16) return run<Float16, kWideLanes>(sizes, tuning, call, pass);
    if (sizes.type == ElementType::BFloat16) return run<BFloat16, kWideLanes>(sizes, tuning, call, pass);
    return run<float, kWideLanes>(sizes, tuning, call, pass);
  });
}

}  // namespace poolgrad::roi
