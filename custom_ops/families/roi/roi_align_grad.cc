// RoiAlignGrad. Bilinear sampling is separable, so each box is a list of samples along each of its two sides.
#include "families/roi/planes.h"

namespace poolgrad::roi {
namespace {

constexpr int64_t kLargestSamplingRatio = 1024;

struct Problem : Sizes {
  bool is_max;
  bool half_pixel;
  int64_t sampling_ratio;
};

template <class F>
struct Tap {
  int64_t offset;  // in a plane
  F weight;
};

// The taps along one side of a box. For an average, each cell under a bin has one, which holds its whole
// weight. For a maximum, each sample has two, and a run of samples outside X has two at offset kOutside.
template <class F>
struct Side {
  static constexpr int64_t kOutside = -1;

  // Follows onnxruntime's arithmetic step by step, so that each sample falls where it did there.
  Side(const Problem& problem, F begin, F end, int64_t bins, int64_t cells, int64_t step) : starts{0} {
    const F shift = problem.half_pixel ? 0.5 : 0, origin = begin - shift;
    const F extent = problem.half_pixel ? (end - shift) - origin : std::max<F>(end - origin, 1);
    const F bin_size = extent / static_cast<F>(bins);
    const int64_t samples =
        problem.sampling_ratio > 0 ? problem.sampling_ratio : static_cast<int64_t>(std::ceil(bin_size));
    for (int64_t bin = 0; bin < bins; ++bin) {
      for (int64_t i = 0; i < samples; ++i) {
        const F within = (static_cast<F>(i) + F{0.5}) * bin_size / static_cast<F>(samples);
        const F at = origin + static_cast<F>(bin) * bin_size + within;
        if (at < -1 || at > static_cast<F>(cells)) {
          const bool in_run = taps.size() > starts.back() && taps.back().offset == kOutside;
          if (problem.is_max && !in_run) taps.insert(taps.end(), 2, {kOutside, 0});
          continue;
        }
        const int64_t low = min(max(0, static_cast<int64_t>(at)), cells - 1), high = min(low + 1, cells - 1);
        const F part = low == high ? 0 : std::max<F>(at, 0) - static_cast<F>(low);
        if (problem.is_max) {
          taps.insert(taps.end(), {{low * step, 1 - part}, {high * step, part}});
        } else {
          merge({low * step, (1 - part) / static_cast<F>(samples)});
          merge({high * step, part / static_cast<F>(samples)});
        }
      }
      starts.push_back(taps.size());
    }
  }

  // The samples move one way, so a cell that has a tap already is among the last few.
  void merge(Tap<F> tap) {
    if (tap.weight == 0) return;
    for (size_t i = taps.size(); i > starts.back() && i + 3 > taps.size(); --i) {
      if (taps[i - 1].offset != tap.offset) continue;
      taps[i - 1].weight += tap.weight;
      return;
    }
    taps.push_back(tap);
  }

  const Tap<F>* first(int64_t bin) const { return taps.data() + starts[bin]; }

  std::vector<Tap<F>> taps;
  std::vector<size_t> starts;  // of each bin's taps, and the end
};

template <class F>
struct Box {
  Side<F> down, across;
};

template <class F, size_t Lanes>
void spread(const Box<F>& box, int64_t row, int64_t column, const std::array<F, Lanes> dy,
            std::array<F, Lanes>* sums) {
  const Tap<F>*const left = box.across.first(column), *const right = box.across.first(column + 1);
  for (const Tap<F>*y = box.down.first(row), *bottom = box.down.first(row + 1); y != bottom; ++y) {
    std::array<F, Lanes> share = dy;
    for (F& value : share) value *= y->weight;
    for (const Tap<F>* x = left; x != right; ++x) {
      const F weight = x->weight;
      std::array<F, Lanes>& cell = sums[y->offset + x->offset];
#pragma GCC unroll 1  // or the loop is unrolled before it can be vectorised
      for (size_t lane = 0; lane < Lanes; ++lane) cell[lane] += weight * share[lane];
    }
  }
}

template <size_t Lanes>
using Index = std::conditional_t<Lanes == 1, int64_t, int32_t>;

// The largest product of a weight and a cell so far, in each lane.
template <class F, size_t Lanes>
struct Winners {
  void take_larger(const Winners& rivals) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < Lanes; ++lane) {
      const bool loses = value[lane] < rivals.value[lane];
      corner[lane] += (rivals.corner[lane] - corner[lane]) & -static_cast<Index<Lanes>>(loses);
      value[lane] = std::max(value[lane], rivals.value[lane]);
    }
  }

  std::array<F, Lanes> value;
  std::array<Index<Lanes>, Lanes> corner;  // counted row-major among the bin's pairs of taps
};

// onnxruntime takes the maximum over the four weighted corners of every sample, not over their sums. The
// first of equal products wins. A sample outside X counts as 0 times the plane's first cell.
template <class F, size_t Lanes>
void pass_to_winner(const Box<F>& box, int64_t row, int64_t column, const std::array<F, Lanes>& dy,
                    const std::array<F, Lanes>* x, std::array<F, Lanes>* sums) {
  const Tap<F>*const down = box.down.first(row), *const across = box.across.first(column);
  const int64_t rows = box.down.first(row + 1) - down, columns = box.across.first(column + 1) - across;
  if (rows == 0 || columns == 0) return;
  const auto tap_at = [&](int64_t i, int64_t j) {
    const bool outside = down[i].offset < 0 || across[j].offset < 0;
    return Tap<F>{outside ? 0 : down[i].offset + across[j].offset, down[i].weight * across[j].weight};
  };
  const auto corner = [&](int64_t i, int64_t j) {
    const Tap<F> tap = tap_at(i, j);
    Winners<F, Lanes> products{x[tap.offset], {}};
    for (F& value : products.value) value *= tap.weight;
    products.corner.fill(static_cast<Index<Lanes>>(i * columns + j));
    return products;
  };
  Winners<F, Lanes> best = corner(0, 0);
  for (int64_t i = 0; i < rows; i += 2) {
    for (int64_t j = 0; j < columns; j += 2) {
      Winners<F, Lanes> sample = corner(i, j);
      sample.take_larger(corner(i, j + 1));
      sample.take_larger(corner(i + 1, j));
      sample.take_larger(corner(i + 1, j + 1));
      best.take_larger(sample);
    }
  }
  for (size_t lane = 0; lane < Lanes; ++lane) {
    const Tap<F> tap = tap_at(best.corner[lane] / columns, best.corner[lane] % columns);
    if (tap.weight != 0) sums[tap.offset][lane] += tap.weight * dy[lane];
  }
}

template <class T, int Lanes>
bool run(const Problem& problem, const Tuning& tuning, const Call& call) {
  using F = Wide<T>;
  using Values = Cell<F, Lanes>;
  const auto* images = call.input<int64_t>(3);
  std::vector<Place> places;
  std::vector<Box<F>> boxes;
  for (int64_t i = 0; i < problem.boxes; ++i) {
    if (images[i] < 0 || images[i] >= problem.batch)
      refuse_image(problem, "batch_indices", text(images[i]), i);
    const auto [left, top, right, bottom] = scaled_box<F>(problem, i, call.input<T>(2) + 4 * i);
    places.push_back({images[i], static_cast<int64_t>(top), i});
    boxes.push_back({{problem, top, bottom, problem.bin_rows, problem.height, problem.width},
                     {problem, left, right, problem.bin_columns, problem.width, 1}});
  }
  const auto add_row = [&](int64_t box, int64_t row, const Values* dy, const Values* x, Values* sums) {
    for (int64_t column = 0; column < problem.bin_columns; ++column) {
      if (problem.is_max) {
        pass_to_winner(boxes[box], row, column, dy[column], x, sums);
      } else {
        spread(boxes[box], row, column, dy[column], sums);
      }
    }
  };
  sum_over_boxes<T, Lanes>(problem, tuning, call, places, problem.is_max, add_row);
  return true;
}

template <int Lanes>
Plan* plan(const Problem& problem, const Tuning& tuning) {
  if (Lanes > 1 && !suits_wide_cells(problem)) return nullptr;
  return plan_of([=](const Call& call) {
    return with_real_type(problem.type,
                          [&](auto zero) { return run<decltype(zero), Lanes>(problem, tuning, call); });
  });
}

class RoiAlignGrad {
 public:
  explicit RoiAlignGrad(const Attributes& attributes)
      : is_max_(attributes.choice("mode", {"avg", "max"}) == 1),
        half_pixel_(
            attributes.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0),
        sampling_ratio_(attributes.integer("sampling_ratio", 0, kLargestSamplingRatio)),
        spatial_scale_(attributes.real("spatial_scale")) {}

  Problem check(const Inputs& inputs) const {
    const Sizes sizes = checked_sizes(inputs, 4, spatial_scale_);
    check_shape("batch_indices", inputs.shapes[3], {sizes.boxes});
    return {sizes, is_max_, half_pixel_, sampling_ratio_};
  }

  static Shapes output_shapes(const Inputs& inputs) { return {inputs.shapes[1]}; }

 private:
  bool is_max_, half_pixel_;
  int64_t sampling_ratio_;
  float spatial_scale_;
};

[[maybe_unused]] const bool kDefined =
    define<RoiAlignGrad, Problem>({"RoiAlignGrad",
                                   {{"dY"}, {"X"}, {"rois"}, {"batch_indices", ElementType::Int64}},
                                   {{"dX"}},
                                   real_types(),
                                   {{"mode", "avg"},
                                    {"sampling_ratio", 0},
                                    {"spatial_scale", 1.0F},
                                    {"coordinate_transformation_mode", "half_pixel"}}},
                                  {{"wide_cells", {plan<kWideLanes>}}, {"general", {plan<1>}}});

}  // namespace
}  // namespace poolgrad::roi
