// All three passes where each group has one channel, so that vectors run across the groups.
#include <algorithm>

#include "families/convolution/regions.h"
#include "families/convolution/weights.h"

namespace poolgrad::convolution {
namespace {

class Depthwise final : public Plan {
 public:
  Depthwise(const Flow& flow, const Regions& regions, const Tuning& tuning, const Routines& routines)
      : flow_(flow), regions_(regions), tuning_(tuning), routines_(routines) {
    // A slice's weights stay in the first-level cache, and a band's cells in the second.
    slice_ = block_size(flow.groups, max(64, tuning.tile_bytes * 4 / 4 / (flow.taps * kFloatBytes)), 32);
    slice_ = min(slice_, round_up(flow.groups, routines.lanes));
    slices_ = ceil_div(flow.groups, slice_);
    const int64_t band_cells =
        max(4 * routines.stencil_rows, tuning.block_bytes * 2 / 4 / (slice_ * kFloatBytes));
    const int64_t bands = ceil_div(flow.result_cells, band_cells);
    parts_ = flow.pass == Pass::WeightGrad ? parts_for(flow, tuning, flow.result_cells, band_cells)
                                           : min(bands, 128);
    bands_in_part_ = ceil_div(bands, parts_);
    for (int64_t tap = 0; tap < flow.taps; ++tap)
      packed_at_.push_back((flow.reversed ? flow.taps - 1 - tap : tap) * slice_);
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
    return {min(slice_, flow_.groups - channel), flow_.taps, 1, 0, flow_.taps, packed_at_.data()};
  }

  template <class Body>
  void for_stencils(const float* source, int64_t part, int64_t channel, Body body) const {
    constexpr int64_t kTilesAtOnce = 40;
    for (int64_t band = part * bands_in_part_; band < (part + 1) * bands_in_part_; ++band) {
      regions_.visit(band, parts_ * bands_in_part_, routines_.stencil_rows,
                     kTilesAtOnce * routines_.stencil_rows, [&](const Cells& cells) {
                       body({cells.count,
                             strip(channel).columns,
                             {source + channel, cells.source_at},
                             cells.taps.data(),
                             static_cast<int64_t>(cells.taps.size()),
                             slice_},
                            cells.result_at);
                     });
    }
  }

  void apply(const Call& call, int64_t part, int64_t channel) const {
    const Scratch weights(flow_.taps * slice_ * kFloatBytes);
    routines_.pack(strip(channel), call.input<float>(1) + channel * flow_.taps, weights.as<float>());
    for_stencils(call.input<float>(0), part, channel, [&](const Stencil& stencil, const int64_t* at) {
      routines_.apply_stencil(stencil, weights.as<float>(), {call.output<float>(0) + channel, at},
                              flow_.addend_of(call, channel, at));
    });
  }

  void correlate(const Call& call, int64_t part, int64_t channel, float* dw) const {
    const Scratch sums(flow_.taps * slice_ * kFloatBytes);
    std::fill_n(sums.as<float>(), flow_.taps * slice_, 0.0F);
    for_stencils(call.input<float>(1), part, channel, [&](const Stencil& stencil, const int64_t* at) {
      routines_.correlate(stencil, {call.input<float>(0) + channel, at}, sums.as<float>());
    });
    routines_.unpack(strip(channel), sums.as<float>(), dw + channel * flow_.taps);
  }

  Flow flow_;
  Regions regions_;
  Tuning tuning_;
  const Routines& routines_;
  int64_t slice_, slices_, parts_, bands_in_part_;
  std::vector<int64_t> packed_at_;
};

}  // namespace

Plan* plan_depthwise(const Problem& problem, const Tuning& tuning, const Routines& routines) {
  if (problem.in > 1 || problem.out > 1) return nullptr;
  const Flow flow(problem);
  const Regions regions(flow);
  return regions.fit() ? new Depthwise(flow, regions, tuning, routines) : nullptr;
}

}  // namespace poolgrad::convolution
