// dW by Winograd's method: tiles of X and dY are carried to the points, where one matrix product sums over
// the tiles, and the sums are carried back to taps. A task does all of that for one block of dW.
#include "families/convolution/weights.h"
#include "families/convolution/winograd_tiles.h"

namespace poolgrad::convolution {
namespace {

// Each block transforms its own channels of X and dY, so blocks are as large as the scratch allows.
constexpr int64_t kBlocksOfSums = 10, kMostColumns = 256, kMostColumnsOfGroups = 128;
constexpr int64_t kMostParts = 32;

// 64 tiles, or fewer of those with very many points.
int64_t tiles_at_once(const Tiles& tiles, const Tuning& tuning) {
  return max(2, min(tuning.tile_bytes / (3 * kLineFloats * kFloatBytes),
                    tuning.block_bytes / (tiles.points * 14 * kFloatBytes)));
}

class WinogradWeightGrad final : public Plan {
 public:
  WinogradWeightGrad(const Flow& flow, const Tiles& tiles, const Tuning& tuning, const Routines& routines)
      : flow_(flow),
        tiles_(tiles),
        panels_(flow, routines),
        tuning_(tuning),
        routines_(routines),
        tiles_at_once_(tiles_at_once(tiles, tuning)),
        parts_(min(kMostParts, parts_for(flow, tuning, tiles.count, 4 * tiles_at_once_))) {
    const int64_t tasks = tasks_for(tiles.products(), tuning);
    const int64_t most_depth_blocks = flow.groups > 1 ? 1 : ceil_div(flow.depth, kLineFloats);
    while (depth_blocks_ < most_depth_blocks || column_blocks_ < panels_.count) {
      const int64_t rows = ceil_div(flow.depth, depth_blocks_),
                    panels = ceil_div(panels_.count, column_blocks_);
      const int64_t columns = panels * panels_.pitch;
      const bool fits = tiles.points * rows * columns * kFloatBytes <= kBlocksOfSums * tuning.block_bytes &&
                        columns <= (flow.groups > 1 ? kMostColumnsOfGroups : kMostColumns);
      if (fits && is_enough(parts_ * depth_blocks_ * column_blocks_, tasks / 2, tuning)) break;
      const bool cuts_columns = (panels > 1 && columns > rows) || depth_blocks_ == most_depth_blocks;
      ++(cuts_columns ? column_blocks_ : depth_blocks_);
    }
  }

  bool run(const Call& call) const override {
    const auto body = [&](int64_t part, int64_t block, float* dw) {
      const Range depths = portion(flow_.depth, block / column_blocks_, depth_blocks_, kLineFloats);
      const Range panels = portion(panels_.count, block % column_blocks_, column_blocks_);
      const Stack sums(tiles_.points, length(panels) * length(depths) * panels_.pitch);
      sum_tiles(call, portion(tiles_.count, part, parts_), depths, panels, sums);
      transform_sums(sums, depths, panels, dw);
    };
    sum_weight_grads(flow_, tuning_, call, parts_, depth_blocks_ * column_blocks_, body);
    return true;
  }

 private:
  // Each point of `sums` gets [panel][depth][pitch].
  void sum_tiles(const Call& call, Range tiles, Range depths, Range panels, const Stack& sums) const {
    const Range whole_groups = panels_.source_channels(panels), dy_channels = panels_.channels(panels);
    const Range x_channels = {whole_groups.begin + depths.begin, whole_groups.end - flow_.depth + depths.end};
    const int64_t depth = length(depths), step = block_size(length(tiles), tiles_at_once_);
    const int64_t x_pitch = spread_pitch(length(x_channels)),
                  dy_pitch = spread_pitch(length(dy_channels) + routines_.lanes - 1);
    const Stack x(tiles_.points, step * x_pitch), dy(tiles_.points, step * dy_pitch);

    std::vector<Panel> list = panels_.list(panels, depth * panels_.pitch);
    for (Panel& panel : list) {  // here the weights are C, and the result is B
      std::swap(panel.b, panel.c);
      panel.columns = round_up(panel.columns, routines_.lanes);
    }
    const std::vector<int64_t> sums_at = multiples(depth, panels_.pitch);
    for (int64_t first = tiles.begin; first < tiles.end; first += step) {
      const Range some = {first, min(tiles.end, first + step)};
      tiles_.transform_source(call.input<float>(1), some, x_channels, {x.data(), x.at.data()}, x_pitch);
      tiles_.transform_result(call.input<float>(0), some, dy_channels, {dy.data(), dy.at.data()}, dy_pitch);
      const Segment segment = {0, 0, length(some)};
      for (int64_t point = 0; point < tiles_.points; ++point) {
        const Rows<const float> from = {x.data() + x.at[point], nullptr};
        const Rows<float> to = {sums.data() + sums.at[point], sums_at.data()};
        const Rows<const float> addend = sums_so_far(to, first == tiles.begin);
        routines_.multiply({depth,
                            from,
                            dy.data() + dy.at[point],
                            to,
                            addend,
                            {&segment, 1},
                            list_of(list),
                            panels_.widest,
                            x_pitch,
                            dy_pitch});
      }
    }
  }

  void transform_sums(const Stack& sums, Range depths, Range panels, float* dw) const {
    const int64_t rows_at_once = kWeightsAtOnce / panels_.pitch;
    const Transform transform(tiles_, &Filter::to_weights);
    const Scratch packed(flow_.taps * rows_at_once * panels_.pitch * kFloatBytes);
    const float* from = sums.data();
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int64_t first = depths.begin; first < depths.end; first += rows_at_once) {
        const Range rows = {first, min(depths.end, first + rows_at_once)};
        const int64_t count = length(rows) * panels_.pitch;
        transform.run({from, sums.at.data()}, {packed.as<float>(), multiples(flow_.taps, count).data()},
                      count);
        panels_.unpack({panel, panel + 1}, rows, packed.as<float>(), dw);
        from += count;
      }
    }
  }

  Flow flow_;
  Tiles tiles_;
  Panels panels_;
  Tuning tuning_;
  const Routines& routines_;
  int64_t tiles_at_once_, parts_, depth_blocks_ = 1, column_blocks_ = 1;
};

}  // namespace

Plan* plan_winograd_weight_grad(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  const Flow flow(problem);
  const std::optional<Tiles> tiles = Tiles::choose(flow, routines);
  return tiles ? new WinogradWeightGrad(flow, *tiles, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
