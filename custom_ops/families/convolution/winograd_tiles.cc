#include "families/convolution/winograd_tiles.h"

#include <algorithm>

#include "families/convolution/regions.h"

namespace poolgrad::convolution {
namespace {

constexpr Filter kOneTap = {1, 1, 1, nullptr, nullptr, nullptr, nullptr, nullptr};

// Keeps a layer's error near 1e-5 of its largest value. F(4x4, 3x3) has 7, and F(5x5, 3x3) has 18.
constexpr double kMostErrorGrowth = 20;

constexpr int64_t kFloatsBetween = 8192;  // two axes' passes

int64_t points_of(const Filter& filter) { return filter.outputs + filter.taps - 1; }

std::vector<const Filter*> filters_for(const Axis& axis, const Routines& routines) {
  if (axis.stride > 1) return {};
  if (axis.kernel == 1) return {&kOneTap};
  std::vector<const Filter*> found;
  for (const Filter* filter = routines.filters; filter->taps > 0; ++filter) {
    if (filter->taps == axis.kernel) found.push_back(filter);
  }
  return found;
}

// In multiplications of the matrix product, for one group. Each point of a cell or a weight costs a trip
// through the cache, and a pass for each axis.
double cost_of(const Tiles& tiles, const Flow& flow, double depth, double columns) {
  double axes = 0;
  for (const Axis& axis : flow.axes) axes += axis.kernel > 1 ? 1 : 0;
  const double of_cell = 6 + 6 * axes, of_weight = 4 + 2 * axes;
  const auto count = static_cast<double>(tiles.count);
  return static_cast<double>(tiles.points) *
         ((count + of_weight) * depth * columns + of_cell * count * (depth + columns));
}

}  // namespace

std::optional<Tiles> Tiles::choose(const Flow& flow, const Routines& routines) {
  if (!flow.allows_winograd || flow.taps == 1) return std::nullopt;
  const auto depth = static_cast<double>(flow.depth),
             columns = static_cast<double>(round_up(flow.columns, routines.lanes));
  const auto padded_depth = static_cast<double>(round_up(flow.depth, routines.lanes));
  constexpr double kWorthwhile = 0.9, kCostOfPacking = 4;
  const double direct = Regions(flow).tap_count() + kCostOfPacking * static_cast<double>(flow.taps);
  double least = kWorthwhile * direct * depth * columns;
  std::optional<Tiles> best;
  for (const Filter* d : filters_for(flow.axes[kDepth], routines)) {
    for (const Filter* h : filters_for(flow.axes[kHeight], routines)) {
      for (const Filter* w : filters_for(flow.axes[kWidth], routines)) {
        if (d->error_growth * h->error_growth * w->error_growth > kMostErrorGrowth) continue;
        Tiles tiles(flow, d, h, w);
        tiles.cost = cost_of(tiles, flow, padded_depth, columns);
        if (tiles.cost >= least) continue;
        least = tiles.cost;
        best = tiles;
      }
    }
  }
  return best;
}

// With dilation, as many tiles as that lie interleaved.
Tiles::Tiles(const Flow& flow, const Filter* depth, const Filter* height, const Filter* width)
    : count(flow.batch), filters{depth, height, width}, flow_(flow), along_{} {
  for (int i = 0; i < kMaxAxes; ++i) {
    const int64_t size = flow.result_size(i), dilation = flow.axes[i].dilation,
                  span = filters[i]->outputs * dilation;
    along_[i] = size / span * dilation + min(size % span, dilation);
    count *= along_[i];
    points *= points_of(*filters[i]);
  }
}

int64_t Tiles::distance(bool in_source) const {
  return filters[kWidth]->outputs * flow_.groups * (in_source ? flow_.depth : flow_.columns);
}

void Tiles::locate(int64_t tile, bool in_source, int64_t* at) const {
  constexpr int kMostAlong = 8;
  int64_t offsets[kMaxAxes][kMostAlong], lengths[kMaxAxes];
  int64_t step = flow_.groups * (in_source ? flow_.depth : flow_.columns);
  for (int i = kWidth; i >= 0; --i) {
    const Axis& axis = flow_.axes[i];
    const int64_t index = tile % along_[i], size = in_source ? flow_.source_size(i) : flow_.result_size(i);
    const int64_t lead = flow_.reversed ? (axis.kernel - 1) * axis.dilation - axis.pad_begin : axis.pad_begin;
    int64_t cell = index / axis.dilation * axis.dilation * filters[i]->outputs + index % axis.dilation -
                   (in_source ? lead : 0);
    lengths[i] = in_source ? points_of(*filters[i]) : filters[i]->outputs;
    for (int64_t j = 0; j < lengths[i]; ++j, cell += axis.dilation)
      offsets[i][j] = cell >= 0 && cell < size ? cell * step : kOutside;
    tile /= along_[i];
    step *= size;
  }
  for (int64_t d = 0; d < lengths[kDepth]; ++d) {
    for (int64_t h = 0; h < lengths[kHeight]; ++h) {
      const bool has_row = offsets[kDepth][d] != kOutside && offsets[kHeight][h] != kOutside;
      const int64_t row = tile * step + offsets[kDepth][d] + offsets[kHeight][h];
      for (int64_t w = 0; w < lengths[kWidth]; ++w)
        *at++ = has_row && offsets[kWidth][w] != kOutside ? row + offsets[kWidth][w] : kOutside;
    }
  }
}

void Tiles::transform(bool in_source, const float* tensor, Range tiles, Range channels, Rows<float> to,
                      int64_t pitch) const {
  const Transform transform(*this, in_source ? &Filter::from_source : &Filter::from_result);
  std::vector<int64_t> at(points);
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile, to.data += pitch) {
    locate(tile, in_source, at.data());
    transform.run({tensor + channels.begin, at.data()}, to, length(channels));
  }
}

Transform::Transform(const Tiles& tiles, TransformAxis Filter::* kind)
    : points_(tiles.points),
      at_once_(std::clamp<int64_t>(kFloatsBetween / points_ / 32 * 32, 32, kMostInLines)),
      between_(2 * points_ * (at_once_ + kLineFloats) * kFloatBytes),
      between_at_(multiples(points_, at_once_ + kLineFloats)) {
  const bool of_weights = kind == &Filter::from_weights || kind == &Filter::to_weights;
  const bool to_points = kind != &Filter::to_result && kind != &Filter::to_weights;
  const auto ends = [&](const Filter& filter) {
    const int64_t points = points_of(filter),
                  of_tile = kind == &Filter::from_source ? points : filter.outputs;
    const int64_t cells = of_weights ? filter.taps : of_tile;
    return to_points ? std::pair(cells, points) : std::pair(points, cells);
  };
  int64_t cells = 1;
  for (const Filter* filter : tiles.filters) cells *= ends(*filter).first;
  for (int i = kWidth; i >= 0; --i) {
    const auto [inputs, outputs] = ends(*tiles.filters[i]);
    if (tiles.filters[i]->*kind) steps_.push_back({tiles.filters[i]->*kind, cells / inputs});
    cells = cells / inputs * outputs;
  }
  ahead_ = of_weights ? 0 : tiles.distance(kind == &Filter::from_source);
  ahead_step_ = to_points ? 0 : steps_.size() - 1;
}

void Transform::run(Rows<const float> from, Rows<float> to, int64_t count, Rows<const float> addend) const {
  for (int64_t first = 0; first < count; first += at_once_) {
    Lines lines{0, min(at_once_, count - first), {from.data + first, from.at}, {}, {}, 0};
    for (size_t i = 0; i < steps_.size(); ++i) {
      lines.lines = steps_[i].lines;
      if (i + 1 < steps_.size()) {
        lines.to = {between_.as<float>() + i * points_ * (at_once_ + kLineFloats), between_at_.data()};
      } else {
        lines.to = {to.data + first, to.at};
        if (addend.data) lines.addend = {addend.data + first, addend.at};
      }
      lines.ahead = i == ahead_step_ ? ahead_ : 0;
      steps_[i].function(lines);
      lines.from = {lines.to.data, lines.to.at};
    }
  }
}

}  // namespace poolgrad::convolution
