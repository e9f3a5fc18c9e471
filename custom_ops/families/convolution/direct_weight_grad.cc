// dW as matrix products that sum over each region's cells. A task keeps a block of dW in the cache, and
// copies the parts of X and dY that it needs next to it, a few cells at a time.
#include <algorithm>

#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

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

class DirectWeightGrad final : public Plan {
 public:
  DirectWeightGrad(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : exchanges_(is_better_exchanged(flow, routines.lanes)),
        flow_(exchanges_ ? exchanged(flow) : flow),
        regions_(regions),
        panels_(flow_, routines),
        tuning_(tuning),
        routines_(routines),
        cells_at_once_(max(2, tuning.tile_bytes / 96)),
        parts_(parts_for(flow, tuning, flow.result_cells, 8 * cells_at_once_)) {
    const double products =
        regions.tap_count() * static_cast<double>(flow.groups * flow.depth * flow.columns);
    const int64_t tasks = tasks_for(products, tuning);
    const int64_t most_depth_blocks = ceil_div(flow_.depth, panels_.tile_rows);
    while (depth_blocks_ < most_depth_blocks || column_blocks_ < panels_.count) {
      const int64_t rows = flow_.taps * ceil_div(flow_.depth, depth_blocks_);
      const int64_t panels = ceil_div(panels_.count, column_blocks_), columns = panels * panels_.pitch;
      const bool fits =
          rows * columns * kFloatBytes <= tuning.block_bytes * 4 / 4 && columns <= 512 && rows <= 512;
      if (fits && parts_ * depth_blocks_ * column_blocks_ >= tasks) break;
      const bool cuts_columns = panels > 1 && (columns > rows || panels > panels_.per_group);
      ++(cuts_columns || depth_blocks_ == most_depth_blocks ? column_blocks_ : depth_blocks_);
    }
  }

  bool run(const Call& call) const override {
    sum_weight_grads(flow_, tuning_, call, parts_, depth_blocks_ * column_blocks_,
                     [&](int64_t part, int64_t block, float* dw) {
                       sum_block(
                           call, part,
                           portion(flow_.depth, block / column_blocks_, depth_blocks_, panels_.tile_rows),
                           portion(panels_.count, block % column_blocks_, column_blocks_), dw);
                     });
    return true;
  }

 private:
  void sum_block(const Call& call, int64_t part, Range depths, Range panels, float* dw) const {
    const int64_t depth = length(depths), pitch = panels_.pitch, rows = flow_.taps * depth;
    const int64_t first_group = panels_.group_of(panels.begin),
                  groups = panels_.group_of(panels.end - 1) + 1 - first_group;
    const int64_t group_pitch = round_up(rows, routines_.lanes) + (flow_.taps > 1 ? routines_.lanes : 0),
                  a_pitch = spread_pitch(groups * group_pitch);
    const int64_t sum_floats = length(panels) * rows * pitch,
                  b_spacing = spread_pitch(cells_at_once_ * pitch);
    const Scratch scratch((sum_floats + length(panels) * b_spacing + cells_at_once_ * a_pitch) * kFloatBytes);
    float *const a = scratch.as<float>(), *const b = a + cells_at_once_ * a_pitch,
                 *const sums = b + length(panels) * b_spacing;
    std::fill_n(sums, sum_floats, 0.0F);

    std::vector<Panel> list = panels_.list(panels, b_spacing);
    std::vector<Piece> a_pieces, b_pieces;
    for (int64_t i = 0; i < length(panels); ++i) {
      b_pieces.push_back({list[i].c, list[i].b, list[i].columns});
      list[i] = {list[i].a / flow_.depth * group_pitch, list[i].b, i * rows * pitch,
                 round_up(list[i].columns, routines_.lanes)};
    }
    const float* broadcast = call.input<float>(exchanges_ ? 0 : 1) + first_group * flow_.depth + depths.begin;
    const float* vectors = call.input<float>(exchanges_ ? 1 : 0) + panels_.channels(panels).begin;
    const std::vector<int64_t> a_at = multiples(rows, 1);
    std::vector<int64_t> sums_at(rows);
    std::vector<Segment> segments;
    regions_.visit(part, parts_, 1, cells_at_once_, [&](const Cells& cells) {
      if (cells.taps.empty()) return;
      list_segments(cells.taps, depth, depth, segments);
      a_pieces.clear();
      int64_t used = 0;
      for (const Segment& segment : segments) {
        for (int64_t g = 0; g < groups; ++g)
          a_pieces.push_back({segment.a + g * flow_.depth, used + g * group_pitch, segment.depth});
        for (int64_t i = 0; i < segment.depth; ++i) sums_at[used++] = (segment.b + i) * pitch;
      }
      routines_.copy_rows({broadcast, exchanges_ ? cells.result_at : cells.source_at}, cells.count, a,
                          a_pitch, a_pieces.data(), static_cast<int64_t>(a_pieces.size()));
      routines_.copy_rows({vectors, exchanges_ ? cells.source_at : cells.result_at}, cells.count, b, pitch,
                          b_pieces.data(), length(panels));
      const Segment all = {0, 0, cells.count};
      routines_.multiply({used,
                          {a, a_at.data()},
                          a_pitch,
                          b,
                          pitch,
                          {sums, sums_at.data()},
                          {sums, sums_at.data()},
                          &all,
                          1,
                          list.data(),
                          length(panels),
                          panels_.widest});
    });
    panels_.unpack(panels, depths, sums, dw);
  }

  bool exchanges_;
  Flow flow_;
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
