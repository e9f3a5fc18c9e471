// dW as matrix products that sum over each region's cells. A task owns a block of dW, and copies the parts of
// X (as A) and dY (as B) that it needs into the cache, a few cells at a time.
#include <algorithm>

#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

// The largest block: B must fit the second-level cache, and so must the copy of A for many narrow groups.
constexpr int64_t kMostColumns = 400, kMostRows = 1024, kMostRowsOfGroups = 400;

// With one tap, X and dY can change places. Then vectors may run along the rows of dW, which saves
// transposing it, or along whichever side fills them better.
bool is_better_exchanged(const Flow& flow, int64_t lanes) {
  if (flow.taps > 1 || flow.groups > 1) return false;
  const auto waste = [&](int64_t columns) {
    return static_cast<double>(round_up(columns, lanes)) / static_cast<double>(columns);
  };
  return waste(flow.in) * (flow.in_stride == 1 ? 0.9 : 1.1) < waste(flow.out);
}

Flow exchanged(Flow flow) {
  std::swap(flow.depth, flow.columns);
  std::swap(flow.depth_stride, flow.column_stride);
  return flow;
}

// What follows these rows in memory, if the task reads most of it: `width` elements of each row.
gemm::Upcoming after(const AnyRows& from, int64_t rows, int64_t width) {
  const int64_t span = from.at[rows - 1] - from.at[0];
  return {from.from(from.at[rows - 1], nullptr).data,
          span <= 2 * rows * width ? span * element_size(from.type) : 0};
}

// Where a task keeps its copies and sums.
struct Block {
  Range depths, panels;
  int64_t groups, group_pitch;  // in a row of A
  int64_t a_pitch, b_spacing;
  float *a, *b, *sums;
};

class DirectWeightGrad final : public Plan {
 public:
  DirectWeightGrad(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : exchanges_(is_better_exchanged(flow, routines.lanes)),
        flow_(exchanges_ ? exchanged(flow) : flow),
        sums_in_dw_(flow.taps == 1 && flow.groups == 1 && flow_.column_stride == 1 &&
                    regions.tap_count() == static_cast<double>(flow.result_cells)),
        regions_(regions),
        panels_(flow_, routines),
        tuning_(tuning),
        routines_(routines),
        // A tile's part of A takes a line and a half of the first-level cache for each cell.
        cells_at_once_(max(2, tuning.tile_bytes / (kLineFloats * kFloatBytes * 3 / 2))),
        parts_(parts_for(flow, tuning, flow.result_cells, 8 * cells_at_once_)) {
    cut_into_blocks(tasks_for(regions.products(), tuning));
  }

  bool run(const Call& call) const override {
    const auto body = [&](int64_t part, int64_t block, float* dw) {
      const Range depths = portion(flow_.depth, block / column_blocks_, depth_blocks_, panels_.tile_rows);
      run_block(call, part, depths, portion(panels_.count, block % column_blocks_, column_blocks_), dw);
    };
    sum_weight_grads(flow_, tuning_, call, parts_, depth_blocks_ * column_blocks_, body);
    return true;
  }

 private:
  // Square blocks copy the least.
  void cut_into_blocks(int64_t tasks) {
    const int64_t most_depth_blocks = ceil_div(flow_.depth, panels_.tile_rows);
    while (depth_blocks_ < most_depth_blocks || column_blocks_ < panels_.count) {
      const int64_t rows = flow_.taps * ceil_div(flow_.depth, depth_blocks_);
      const int64_t panels = ceil_div(panels_.count, column_blocks_), columns = panels * panels_.pitch;
      const int64_t groups = ceil_div(panels, panels_.per_group);
      const bool too_wide = columns > kMostColumns || (groups > 1 && groups * rows > kMostRowsOfGroups);
      const bool too_large = !sums_in_dw_ && rows * columns * kFloatBytes > 2 * tuning_.block_bytes;
      const bool too_few = !is_enough(parts_ * depth_blocks_ * column_blocks_, tasks, tuning_);
      if (!too_wide && !too_large && !too_few && rows <= kMostRows) return;
      const bool cuts_columns = panels > 1 && (too_wide || groups > 1 || columns > rows);
      ++(cuts_columns || depth_blocks_ == most_depth_blocks ? column_blocks_ : depth_blocks_);
    }
  }

  void run_block(const Call& call, int64_t part, Range depths, Range panels, float* dw) const {
    const int64_t rows = flow_.taps * length(depths);
    const int64_t groups = length(panels_.source_channels(panels)) / flow_.depth;
    const int64_t group_pitch = round_up(rows, routines_.lanes) + (flow_.taps > 1 ? routines_.lanes : 0);
    const int64_t a_pitch = spread_pitch(groups * group_pitch);
    const int64_t b_spacing = spread_pitch(cells_at_once_ * panels_.pitch);
    const int64_t sum_floats = sums_in_dw_ ? 0 : length(panels) * rows * panels_.pitch;
    const Scratch scratch((cells_at_once_ * a_pitch + length(panels) * b_spacing + sum_floats) * kFloatBytes);
    auto* const a = scratch.as<float>();
    float* const b = a + cells_at_once_ * a_pitch;
    float* const sums = sums_in_dw_ ? dw + depths.begin * flow_.depth_stride + panels_.channels(panels).begin
                                    : b + length(panels) * b_spacing;
    std::fill_n(sums, sum_floats, 0.0F);
    sum_cells(call, part, {depths, panels, groups, group_pitch, a_pitch, b_spacing, a, b, sums});
    if (!sums_in_dw_) panels_.unpack(panels, depths, sums, dw);
  }

  void sum_cells(const Call& call, int64_t part, const Block& block) const {
    const int64_t depth = length(block.depths), pitch = panels_.pitch;
    std::vector<Panel> list = panels_.list(block.panels, block.b_spacing);
    std::vector<Piece> a_pieces, b_pieces;
    for (Panel& panel : list) {
      const int64_t packed_at = static_cast<int64_t>(b_pieces.size()) * flow_.taps * depth * pitch;
      b_pieces.push_back({panel.c, panel.b, panel.columns});
      panel.a = panel.a / flow_.depth * block.group_pitch;
      if (sums_in_dw_) continue;
      panel.c = packed_at;
      panel.columns = round_up(panel.columns, routines_.lanes);
    }
    const Range channels = panels_.channels(block.panels);
    const AnyRows dy = {call.inputs[0]}, x = {call.inputs[1], nullptr, flow_.x_type};
    const int64_t first_of_a = panels_.source_channels(block.panels).begin + block.depths.begin;
    std::vector<int64_t> sums_at(flow_.taps * depth);
    std::vector<Segment> segments;
    bool is_first = sums_in_dw_;
    regions_.visit(part, parts_, 1, cells_at_once_, [&](const Cells& cells) {
      if (cells.taps.empty()) return;
      list_segments(cells.taps, depth, depth, segments);
      a_pieces.clear();
      int64_t rows = 0;
      for (const Segment& segment : segments) {
        for (int64_t g = 0; g < block.groups; ++g) {
          a_pieces.push_back({segment.a + g * flow_.depth, rows + g * block.group_pitch, segment.depth});
        }
        for (int64_t i = 0; i < segment.depth; ++i) {
          sums_at[rows++] = (segment.b + i) * (sums_in_dw_ ? flow_.depth_stride : pitch);
        }
      }
      const AnyRows a =
          exchanges_ ? dy.from(first_of_a, cells.result_at) : x.from(first_of_a, cells.source_at);
      const AnyRows b =
          exchanges_ ? x.from(channels.begin, cells.source_at) : dy.from(channels.begin, cells.result_at);
      routines_.copy_rows(a, cells.count, block.a, block.a_pitch, list_of(a_pieces));
      routines_.copy_rows(b, cells.count, block.b, pitch, list_of(b_pieces));

      const Rows<float> sums = {block.sums, sums_at.data()};
      const Segment all = {0, 0, cells.count};
      Product product = {
          rows,      {block.a, nullptr}, block.b,        sums,          sums_so_far(sums, is_first),
          {&all, 1}, list_of(list),      panels_.widest, block.a_pitch, pitch};
      product.upcoming[0] = after(a, cells.count, rows * block.groups);
      product.upcoming[1] = after(b, cells.count, length(channels));
      routines_.multiply(product);
      is_first = false;
    });
  }

  bool exchanges_;
  Flow flow_;
  bool sums_in_dw_;  // else in packed panels
  Regions regions_;
  Panels panels_;
  Tuning tuning_;
  const Routines& routines_;
  int64_t cells_at_once_, parts_, depth_blocks_ = 1, column_blocks_ = 1;
};

}  // namespace

Plan* plan_direct_weight_grad(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  const Flow flow(problem);
  const Regions regions(flow);
  return regions.fit() ? new DirectWeightGrad(flow, regions, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
