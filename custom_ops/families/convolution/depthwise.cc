// All three passes where a group has so few channels that vectors must run across the groups.
#include <algorithm>

#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

// Longer runs of channels than would fit the first-level cache still pay, as memory delivers them faster.
constexpr int64_t kNarrowestSlice = 64, kTilesOfWeights = 4;
constexpr int64_t kFewestCellsInPart = 1024;
constexpr int64_t kTilesAtOnce = 40;
constexpr int64_t kChannelsAhead = 128;  // of whole tiles, which is about as long as memory takes

class Depthwise final : public Plan {
 public:
  Depthwise(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : flow_(flow),
        regions_(regions),
        tuning_(tuning),
        routines_(routines),
        width_(flow.in),
        channels_(flow.groups * flow.in) {
    const int64_t fitting = kTilesOfWeights * tuning.tile_bytes / (flow.taps * width_ * kFloatBytes);
    slice_ =
        min(block_size(channels_, max(kNarrowestSlice, fitting), 32), round_up(channels_, routines.lanes));
    pitch_ = spread_pitch(slice_);
    slices_ = ceil_div(channels_, slice_);
    parts_ = flow.pass == Pass::WeightGrad
                 ? parts_for(flow, tuning, flow.result_cells, kFewestCellsInPart)
                 : ceil_div(tasks_for(regions.products() + flow.cost_of_writing(), tuning), slices_);
    // A band's edges and its inside read the same cells, so those must stay in the cache.
    const int64_t band_cells =
        max(4 * routines.stencil_rows, 2 * tuning.block_bytes / (slice_ * kFloatBytes));
    const int64_t bands = ceil_div(flow.result_cells, band_cells);
    bands_in_part_ = ceil_div(bands, parts_);
    for (int64_t tap = 0; tap < flow.taps; ++tap)
      packed_at_.push_back((flow.reversed ? flow.taps - 1 - tap : tap) * width_ * pitch_);
  }

  bool run(const Call& call) const override {
    if (flow_.pass == Pass::WeightGrad) {
      sum_weight_grads(flow_, tuning_, call, parts_, slices_, [&](int64_t part, int64_t slice, float* dw) {
        correlate(call, part, slice * slice_, dw);
      });
    } else {
      call.parallel(parts_ * slices_,
                    [&](int64_t task) { apply(call, task / slices_, task % slices_ * slice_); });
    }
    return true;
  }

 private:
  Strip strip(int64_t channel) const {
    return {min(slice_, channels_ - channel), flow_.taps, 1, 0, flow_.taps, packed_at_.data()};
  }

  // Calls visit(offset in W, packed offset) for each weight of a slice of groups.
  template <class Visit>
  void for_group_weights(int64_t channel, Visit visit) const {
    for (int64_t out = 0, at = channel * flow_.out_stride; out < strip(channel).columns; ++out) {
      for (int64_t in = out & -width_; in < (out & -width_) + width_; ++in) {
        const int64_t place = (in ^ out) * pitch_ + (flow_.reversed ? out : in);
        for (const int64_t row : packed_at_) visit(at++, row + place);
      }
    }
  }

  template <class Body>
  void for_stencils(const float* source, int64_t part, int64_t channel, Body body) const {
    const int64_t tile = routines_.stencil_rows, channels = strip(channel).columns;
    const int64_t ahead = tile * ceil_div(kChannelsAhead, slice_);
    const auto visit = [&](const Cells& cells) {
      const Rows<const float> from = {source + channel, cells.source_at};
      body({cells.count, channels, width_, from, list_of(cells.taps), list_of(cells.fresh), pitch_, ahead},
           cells.result_at);
    };
    for (int64_t band = part * bands_in_part_; band < (part + 1) * bands_in_part_; ++band) {
      regions_.visit(band, parts_ * bands_in_part_, tile, kTilesAtOnce * tile, visit);
    }
  }

  void apply(const Call& call, int64_t part, int64_t channel) const {
    const Scratch weights(flow_.taps * width_ * pitch_ * kFloatBytes);
    const auto* w = call.input<float>(1);
    if (width_ == 1) {
      routines_.pack(strip(channel), w + channel * flow_.taps, weights.as<float>());
    } else {
      std::fill_n(weights.as<float>(), flow_.taps * width_ * pitch_, 0.0F);
      for_group_weights(channel,
                        [&](int64_t at, int64_t packed_at) { weights.as<float>()[packed_at] = w[at]; });
    }
    for_stencils(call.input<float>(0), part, channel, [&](const Stencil& stencil, const int64_t* at) {
      routines_.apply_stencil(stencil, weights.as<float>(), {call.output<float>(0) + channel, at},
                              flow_.addend_of(call, channel, at));
    });
  }

  void correlate(const Call& call, int64_t part, int64_t channel, float* dw) const {
    const Scratch sums(flow_.taps * width_ * pitch_ * kFloatBytes);
    std::fill_n(sums.as<float>(), flow_.taps * width_ * pitch_, 0.0F);
    for_stencils(call.input<float>(1), part, channel, [&](const Stencil& stencil, const int64_t* at) {
      routines_.correlate(stencil, {call.input<float>(0) + channel, at}, sums.as<float>());
    });
    if (width_ == 1) return routines_.unpack(strip(channel), sums.as<float>(), dw + channel * flow_.taps);
    for_group_weights(channel, [&](int64_t at, int64_t packed_at) { dw[at] = sums.as<float>()[packed_at]; });
  }

  Flow flow_;
  Regions regions_;
  Tuning tuning_;
  const Routines& routines_;
  int64_t width_, channels_, slice_, pitch_, slices_, parts_, bands_in_part_;
  std::vector<int64_t> packed_at_;
};

}  // namespace

Plan* plan_depthwise(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  // A group that fills a vector suits the matrix product as well, except in dW.
  const int64_t widest = problem.pass == Pass::WeightGrad ? routines.lanes : routines.lanes / 2;
  const bool is_narrow = (problem.in == 4 || problem.in == 8) && problem.in <= widest && problem.groups > 1;
  if (problem.in != problem.out || (problem.in > 1 && !is_narrow)) return nullptr;
  const Flow flow(problem);
  const Regions regions(flow);
  return regions.fit() ? new Depthwise(flow, regions, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
