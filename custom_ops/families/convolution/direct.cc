// Y or dX as matrix products over each region's cells, which are read where they lie. A task packs a block of
// weights that fits the cache, and runs its share of the cells past it.
#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

constexpr int64_t kCellsAtOnce = 240;

class Direct final : public Plan {
 public:
  Direct(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : flow_(flow), regions_(regions), panels_(flow, routines), routines_(routines) {
    // A tile's rows of A stay in the first-level cache while the panels pass.
    const int64_t inner = tuning.tile_bytes / (panels_.tile_rows * kFloatBytes);
    depth_block_ = block_size(flow.depth, max(16, inner / flow.taps), flow.depth > 16 ? 16 : 1);
    depth_block_ = min(depth_block_, flow.depth);
    column_blocks_ =
        ceil_div(panels_.count, max(1, tuning.block_bytes / (panel_floats(depth_block_) * kFloatBytes)));

    // Each band packs the weights again, and each block of columns reads the source again.
    const double products =
        regions.tap_count() * static_cast<double>(flow.groups * flow.depth * flow.columns);
    const int64_t tasks = tasks_for(
        products + 16.0 * static_cast<double>(flow.result_cells * flow.groups * flow.columns), tuning);
    bands_ = max(1, flow.result_cells / 2048);
    while (bands_ * column_blocks_ < tasks) {
      const bool is_wide = panels_.count * panels_.pitch / column_blocks_ * 3 > flow.result_cells / bands_;
      if (is_wide && column_blocks_ < panels_.count) {
        ++column_blocks_;
      } else {
        ++bands_;
      }
    }
  }

  bool run(const Call& call) const override {
    call.parallel(bands_ * column_blocks_, [&](int64_t task) {
      run_block(call, task / column_blocks_, portion(panels_.count, task % column_blocks_, column_blocks_));
    });
    return true;
  }

 private:
  int64_t panel_floats(int64_t depth) const { return flow_.taps * depth * panels_.pitch; }

  void run_block(const Call& call, int64_t band, Range panels) const {
    const Scratch packed(length(panels) * panel_floats(depth_block_) * kFloatBytes);
    const float* source = call.input<float>(0) + panels_.source_channels(panels).begin;
    const int64_t channel = panels_.channels(panels).begin;
    float* result = call.output<float>(0) + channel;
    std::vector<Segment> segments;
    for (int64_t first = 0; first < flow_.depth; first += depth_block_) {
      const int64_t depth = min(depth_block_, flow_.depth - first);
      panels_.pack(panels, {first, first + depth}, call.input<float>(1), packed.as<float>());
      const std::vector<Panel> list = panels_.list(panels, panel_floats(depth));
      regions_.visit(band, bands_, panels_.tile_rows, kCellsAtOnce, [&](const Cells& cells) {
        if (first > 0 && cells.taps.empty()) return;
        list_segments(cells.taps, depth, depth, segments);
        const Rows<const float> addend = first > 0 ? Rows<const float>{result, cells.result_at}
                                                   : flow_.addend_of(call, channel, cells.result_at);
        routines_.multiply({cells.count,
                            {source + first, cells.source_at},
                            1,
                            packed.as<float>(),
                            panels_.pitch,
                            {result, cells.result_at},
                            addend,
                            segments.data(),
                            static_cast<int64_t>(segments.size()),
                            list.data(),
                            length(panels),
                            panels_.widest});
      });
    }
  }

  Flow flow_;
  Regions regions_;
  Panels panels_;
  const Routines& routines_;
  int64_t depth_block_, column_blocks_, bands_;
};

}  // namespace

Plan* plan_direct(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  const Flow flow(problem);
  const Regions regions(flow);
  return regions.fit() ? new Direct(flow, regions, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
