// Y or dX by Winograd's method: tiles of the source and the weights are carried to a few points, where each
// is one matrix product, and the products are carried back to tiles of the result.
//
// The tasks share whichever side is small enough to stay in the last-level cache, and each transforms its own
// part of the other: a few tiles against all weights, or a few columns of weights against a slab of tiles.
#include "families/convolution/weights.h"
#include "families/convolution/winograd_tiles.h"

namespace poolgrad::convolution {
namespace {

class Winograd final : public Plan {
 public:
  Winograd(const Flow& flow, const Tiles& tiles, const Tuning& tuning, const Routines& routines)
      : flow_(flow), tiles_(tiles), panels_(flow, routines), routines_(routines) {
    const int64_t point_bytes = tiles.points * kFloatBytes, channels = flow.groups * flow.depth;
    const int64_t weight_floats = panels_.count * panels_.pitch * flow.depth,
                  shared_bytes = 24 * tuning.block_bytes;
    tasks_ = tasks_for(static_cast<double>(tiles.count) * static_cast<double>(tiles.points * weight_floats),
                       tuning);
    shares_weights_ = weight_floats * point_bytes <= shared_bytes &&
                      (flow.groups > 1 || weight_floats <= tiles.count * channels);
    if (shares_weights_) {
      const int64_t most_panels =
          max(panels_.per_group, 128 / panels_.pitch / panels_.per_group * panels_.per_group);
      const int64_t width = min(most_panels, panels_.count) * panels_.pitch;
      const int64_t fitting =
          4 * tuning.block_bytes / 2 / (point_bytes * (width + ceil_div(width, flow.columns) * flow.depth));
      tile_block_ = block_size(tiles.count, max(24, min(fitting, 96)), panels_.tile_rows);
      panel_block_ = block_size(
          panels_.count, min(most_panels, panels_.count * ceil_div(tiles.count, tile_block_) / tasks_));
      depth_block_ = flow.depth;
    } else {
      tile_block_ = block_size(tiles.count, max(48, min(144, shared_bytes / (point_bytes * channels))),
                               panels_.tile_rows);
      panel_block_ = block_size(panels_.count, min(32 / panels_.pitch, panels_.count / tasks_));
      depth_block_ = block_size(flow.depth, tuning.tile_bytes / 96, 8);
    }
  }

  bool run(const Call& call) const override {
    shares_weights_ ? run_with_shared_weights(call) : run_with_shared_tiles(call);
    return true;
  }

 private:
  static Range block(int64_t index, int64_t size, int64_t total) {
    return {index * size, min(total, (index + 1) * size)};
  }

  void run_with_shared_weights(const Call& call) const {
    const int64_t spacing = flow_.depth * panels_.pitch, blocks = ceil_div(panels_.count, panel_block_);
    const Stack weights(tiles_.points, panels_.count * spacing);
    const int64_t parts = min(tasks_, panels_.count);
    call.parallel(parts, [&](int64_t part) {
      const Range panels = portion(panels_.count, part, parts);
      transform_weights(call, panels, {0, flow_.depth},
                        {weights.data() + panels.begin * spacing, weights.at.data()});
    });
    call.parallel(ceil_div(tiles_.count, tile_block_) * blocks, [&](int64_t task) {
      const Range tiles = block(task / blocks, tile_block_, tiles_.count),
                  panels = block(task % blocks, panel_block_, panels_.count);
      const Range channels = panels_.source_channels(panels);
      const int64_t pitch = spread_pitch(length(channels));
      const Stack source(tiles_.points, length(tiles) * pitch),
          sums(tiles_.points, length(tiles) * sum_pitch(panels));
      tiles_.transform_source(call.input<float>(0), tiles, channels, {source.data(), source.at.data()},
                              pitch);
      multiply(length(tiles), panels, {0, flow_.depth}, {source.data(), source.at.data()}, pitch,
               {weights.data() + panels.begin * spacing, weights.at.data()}, sums);
      transform_sums(call, tiles, panels, sums);
    });
  }

  void run_with_shared_tiles(const Call& call) const {
    const int64_t channels = flow_.groups * flow_.depth, pitch = spread_pitch(channels);
    const Stack source(tiles_.points, tile_block_ * pitch);
    for (int64_t slab = 0; slab * tile_block_ < tiles_.count; ++slab) {
      const Range tiles = block(slab, tile_block_, tiles_.count);
      const int64_t parts = min(tasks_, length(tiles));
      call.parallel(parts, [&](int64_t part) {
        const Range own = portion(length(tiles), part, parts);
        tiles_.transform_source(call.input<float>(0), {tiles.begin + own.begin, tiles.begin + own.end},
                                {0, channels}, {source.data() + own.begin * pitch, source.at.data()}, pitch);
      });
      call.parallel(ceil_div(panels_.count, panel_block_), [&](int64_t task) {
        const Range panels = block(task, panel_block_, panels_.count);
        const Stack weights(tiles_.points, length(panels) * depth_block_ * panels_.pitch),
            sums(tiles_.points, length(tiles) * sum_pitch(panels));
        for (int64_t i = 0; i * depth_block_ < flow_.depth; ++i) {
          const Range depths = block(i, depth_block_, flow_.depth);
          transform_weights(call, panels, depths, {weights.data(), weights.at.data()});
          multiply(length(tiles), panels, depths,
                   {source.data() + panels_.source_channels(panels).begin, source.at.data()}, pitch,
                   {weights.data(), weights.at.data()}, sums);
        }
        transform_sums(call, tiles, panels, sums);
      });
    }
  }

  int64_t sum_pitch(Range panels) const {
    return round_up(length(panels_.channels(panels)), routines_.lanes);
  }

  // Each point gets [panel][depth][pitch].
  void transform_weights(const Call& call, Range panels, Range depths, Rows<float> to) const {
    const int64_t rows_at_once = 512 / panels_.pitch;
    const Transform transform(tiles_, &Filter::from_weights);
    const Scratch packed(flow_.taps * rows_at_once * panels_.pitch * kFloatBytes);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int64_t first = depths.begin; first < depths.end; first += rows_at_once) {
        const Range rows = {first, min(depths.end, first + rows_at_once)};
        const int64_t count = length(rows) * panels_.pitch;
        panels_.pack({panel, panel + 1}, rows, call.input<float>(1), packed.as<float>());
        transform.run({packed.as<float>(), multiples(flow_.taps, count).data()}, to, count);
        to.data += count;
      }
    }
  }

  void multiply(int64_t rows, Range panels, Range depths, Rows<const float> source, int64_t pitch,
                Rows<const float> weights, const Stack& sums) const {
    const std::vector<Panel> list = panels_.list(panels, length(depths) * panels_.pitch);
    const std::vector<int64_t> source_at = multiples(rows, pitch),
                               sums_at = multiples(rows, sum_pitch(panels));
    const Segment segment = {depths.begin, 0, length(depths)};
    for (int64_t point = 0; point < tiles_.points; ++point) {
      float* to = sums.data() + sums.at[point];
      routines_.multiply({rows,
                          {source.data + source.at[point], source_at.data()},
                          1,
                          weights.data + weights.at[point],
                          panels_.pitch,
                          {to, sums_at.data()},
                          {depths.begin > 0 ? to : nullptr, sums_at.data()},
                          &segment,
                          1,
                          list.data(),
                          length(panels),
                          panels_.widest});
    }
  }

  void transform_sums(const Call& call, Range tiles, Range panels, const Stack& sums) const {
    const Transform transform(tiles_, &Filter::to_result);
    const Range channels = panels_.channels(panels);
    const int64_t pitch = sum_pitch(panels);
    std::vector<int64_t> at(tiles_.points);
    for (int64_t i = 0; i < length(tiles); ++i) {
      tiles_.locate_result(tiles.begin + i, at.data());
      transform.run({sums.data() + i * pitch, sums.at.data()},
                    {call.output<float>(0) + channels.begin, at.data()}, length(channels),
                    flow_.addend_of(call, channels.begin, at.data()));
    }
  }

  Flow flow_;
  Tiles tiles_;
  Panels panels_;
  const Routines& routines_;
  bool shares_weights_;
  int64_t tasks_, tile_block_, panel_block_, depth_block_;
};

}  // namespace

Plan* plan_winograd(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  const Flow flow(problem);
  const std::optional<Tiles> tiles = Tiles::choose(flow, routines);
  return tiles ? new Winograd(flow, *tiles, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
