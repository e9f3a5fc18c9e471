// Y or dX by Winograd's method: tiles of the source and the weights are carried to a few points, where each
// is one matrix product, and the products are carried back to tiles of the result.
//
// The tasks share whichever side is small enough to stay in the last-level cache, and each transforms its own
// part of the other: a few tiles against all weights, or a few columns of weights against a slab of tiles.
#include "families/convolution/weights.h"
#include "families/convolution/winograd_tiles.h"

namespace poolgrad::convolution {
namespace {

constexpr int64_t kSharedBlocks = 24;  // of the last-level cache

// Tiles that pass the weights together: fewer would wait for the weights, and more would gain nothing.
constexpr int64_t kFewestTiles = 24, kMostTiles = 96, kMostTilesInSlab = 144;
constexpr int64_t kChannelsOfGroups = 128, kColumnsOfSlab = 32;  // in one task

class Winograd final : public Plan {
 public:
  Winograd(const Flow& flow, const Tiles& tiles, const Tuning& tuning, const Routines& routines)
      : flow_(flow),
        tiles_(tiles),
        panels_(flow, routines),
        routines_(routines),
        tasks_(tasks_for(tiles.products(), tuning)) {
    const int64_t point_bytes = tiles.points * kFloatBytes, channels = flow.groups * flow.depth;
    const int64_t weights = panels_.count * panels_.pitch * flow.depth;
    const int64_t shared = kSharedBlocks * tuning.block_bytes / point_bytes;
    shares_weights_ = weights <= shared && (flow.groups > 1 || weights <= tiles.count * channels);
    if (shares_weights_) {
      const int64_t groups =
          min(flow.groups, max(1, kChannelsOfGroups / (panels_.per_group * panels_.pitch)));
      const int64_t fitting = 2 * tuning.block_bytes / (point_bytes * groups * (flow.depth + flow.columns));
      const int64_t wanted = max(kFewestTiles, min(min(fitting, kMostTiles), tiles.count / tasks_));
      tile_block_ = block_size(tiles.count, wanted, panels_.tile_rows);
      const int64_t for_threads = 2 * panels_.count * ceil_div(tiles.count, tile_block_) / tasks_;
      panel_block_ = block_size(panels_.count, min(groups * panels_.per_group, for_threads));
      depth_block_ = flow.depth;
    } else {
      const int64_t wanted = max(2 * kFewestTiles, min(kMostTilesInSlab, shared / channels));
      tile_block_ = block_size(tiles.count, wanted, panels_.tile_rows);
      panel_block_ = block_size(panels_.count, min(kColumnsOfSlab / panels_.pitch, panels_.count / tasks_));
      depth_block_ = block_size(flow.depth, tuning.tile_bytes / (kFewestTiles * kFloatBytes), 8);
      cuts_of_slab_ = max(1, min(tuning.cores / panels_.count, tile_block_ / kFewestTiles));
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
      const int64_t cuts = min(cuts_of_slab_, length(tiles));
      call.parallel(ceil_div(panels_.count, panel_block_) * cuts, [&](int64_t task) {
        const Range own = portion(length(tiles), task % cuts, cuts);
        run_columns(call, {tiles.begin + own.begin, tiles.begin + own.end},
                    block(task / cuts, panel_block_, panels_.count),
                    {source.data() + own.begin * pitch, source.at.data()}, pitch);
      });
    }
  }

  void run_columns(const Call& call, Range tiles, Range panels, Rows<const float> source,
                   int64_t pitch) const {
    const Stack weights(tiles_.points, length(panels) * depth_block_ * panels_.pitch);
    const Stack sums(tiles_.points, length(tiles) * sum_pitch(panels));
    source.data += panels_.source_channels(panels).begin;
    for (int64_t i = 0; i * depth_block_ < flow_.depth; ++i) {
      const Range depths = block(i, depth_block_, flow_.depth);
      transform_weights(call, panels, depths, {weights.data(), weights.at.data()});
      multiply(length(tiles), panels, depths, source, pitch, {weights.data(), weights.at.data()}, sums);
    }
    transform_sums(call, tiles, panels, sums);
  }

  int64_t sum_pitch(Range panels) const {
    return round_up(length(panels_.channels(panels)), routines_.lanes);
  }

  // Each point gets [panel][depth][pitch].
  void transform_weights(const Call& call, Range panels, Range depths, Rows<float> to) const {
    const int64_t rows_at_once = kWeightsAtOnce / panels_.pitch;
    const Transform transform(tiles_, &Filter::from_weights);
    const Scratch packed(flow_.taps * rows_at_once * panels_.pitch * kFloatBytes);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int64_t first = depths.begin; first < depths.end; first += rows_at_once) {
        const Range rows = {first, min(depths.end, first + rows_at_once)};
        const int64_t count = length(rows) * panels_.pitch;
        panels_.pack({panel, panel + 1}, rows, call, packed.as<float>());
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
      const Rows<const float> from = {source.data + source.at[point], source_at.data()};
      const Rows<float> to = {sums.data() + sums.at[point], sums_at.data()};
      routines_.multiply({rows,
                          from,
                          weights.data + weights.at[point],
                          to,
                          sums_so_far(to, depths.begin == 0),
                          {&segment, 1},
                          list_of(list),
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
  int64_t tasks_, tile_block_, panel_block_, depth_block_, cuts_of_slab_ = 1;
  bool shares_weights_;
};

}  // namespace

Plan* plan_winograd(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  const Flow flow(problem);
  const std::optional<Tiles> tiles = Tiles::choose(flow, routines);
  return tiles ? new Winograd(flow, *tiles, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
