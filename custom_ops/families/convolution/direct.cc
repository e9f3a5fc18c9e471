// Y or dX as matrix products over each region's cells, which are read where they lie. A task packs a block of
// weights that fits the cache, and runs its share of the cells past it.
#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

constexpr int64_t kCellsAtOnce = 240;

// Each band packs the weights again, which this many cells make negligible.
constexpr int64_t kCellsInBand = 2048;

class Direct final : public Plan {
 public:
  Direct(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : flow_(flow), regions_(regions), panels_(flow, routines), routines_(routines) {
    // A tile's rows of A stay in the first-level cache while the panels pass.
    const int64_t inner = tuning.tile_bytes / (panels_.tile_rows * kFloatBytes);
    depth_block_ = min(flow.depth, block_size(flow.depth, max(kLineFloats, inner / flow.taps), kLineFloats));

    // CPUs with the widest vectors have larger second-level caches too.
    const int64_t block_floats = tuning.block_bytes / kFloatBytes * (routines.lanes > 8 ? 2 : 1);
    column_blocks_ = ceil_div(panels_.count, max(1, block_floats / panel_floats(depth_block_)));
    bands_ = max(1, flow.result_cells / kCellsInBand);

    // For more tasks, cut the columns first: reading the source again costs less than packing again.
    const int64_t tasks = tasks_for(regions.products() + flow.cost_of_writing(), tuning);
    while (!is_enough(bands_ * column_blocks_, tasks, tuning)) {
      const bool is_wide = 3 * panels_.count * panels_.pitch / column_blocks_ > flow.result_cells / bands_;
      ++(is_wide && column_blocks_ < panels_.count ? column_blocks_ : bands_);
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
      panels_.pack(panels, {first, first + depth}, call, packed.as<float>());
      const std::vector<Panel> list = panels_.list(panels, panel_floats(depth));
      regions_.visit(band, bands_, panels_.tile_rows, kCellsAtOnce, [&](const Cells& cells) {
        if (first > 0 && cells.taps.empty()) return;
        list_segments(cells.taps, depth, depth, segments);
        const Rows<float> to = {result, cells.result_at};
        const auto addend = first > 0 ? sums_so_far(to, false) : flow_.addend_of(call, channel, to.at);
        const Rows<const float> from = {source + first, cells.source_at};
        routines_.multiply({cells.count, from, packed.as<float>(), to, addend, list_of(segments),
                            list_of(list), panels_.widest});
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
