// How the general kernels divide a tensor, which is all that they need to know of its layout.
#pragma once

#include <algorithm>

#include "core/half.h"
#include "families/pooling/problem.h"

namespace poolgrad::pooling::general {

constexpr int64_t kMaxLanes = 16;

// A few channels of one image: a single plane, or with channels_last up to kMaxLanes interleaved ones.
struct Tile {
  int64_t x_offset;
  int64_t y_offset;
  int64_t lanes;
  int64_t step;  // elements from one cell to the next

  int64_t x(int64_t cell, int64_t lane) const { return x_offset + cell * step + lane; }
  int64_t y(int64_t cell, int64_t lane) const { return y_offset + cell * step + lane; }
};

// A tile of dX while it is being summed: in place, or for the half types in float32 scratch.
template <class T>
class GradientSums {
  static constexpr bool kInPlace = std::is_same_v<T, Wide<T>>;

 public:
  static size_t scratch_bytes(int64_t elements) {
    return kInPlace ? 0 : static_cast<size_t>(elements) * sizeof(Wide<T>);
  }

  GradientSums(const Tile& tile, int64_t cells, void* dx, void* scratch)
      : tile_(tile),
        cells_(cells),
        dx_(static_cast<T*>(dx)),
        sums_(kInPlace ? static_cast<Wide<T>*>(dx) + tile.x_offset : static_cast<Wide<T>*>(scratch)),
        step_(kInPlace ? tile.step : tile.lanes) {
    if (step_ == tile.lanes) {
      std::fill_n(sums_, cells * step_, Wide<T>{0});
    } else {
      for (int64_t cell = 0; cell < cells; ++cell) std::fill_n(sums_ + cell * step_, tile.lanes, Wide<T>{0});
    }
  }

  void add(int64_t cell, int64_t lane, Wide<T> value) { sums_[cell * step_ + lane] += value; }

  void finish() const {
    if constexpr (!kInPlace) {
      for (int64_t cell = 0; cell < cells_; ++cell) {
        for (int64_t lane = 0; lane < tile_.lanes; ++lane) {
          dx_[tile_.x(cell, lane)] = narrow<T>(sums_[cell * step_ + lane]);
        }
      }
    }
  }

 private:
  const Tile tile_;
  const int64_t cells_;
  T* const dx_;
  Wide<T>* const sums_;
  const int64_t step_;
};

// A plan whose units are tiles.
class TilePlan : public PoolPlan {
 public:
  TilePlan(const Problem& problem, const Tuning& tuning)
      : PoolPlan(problem, tuning),
        problem_(problem),
        lanes_(problem.channels_last ? std::min(problem.channels, kMaxLanes) : 1),
        tiles_per_image_((problem.channels + lanes_ - 1) / lanes_) {}

  Work work() const override { return {problem_.batch * tiles_per_image_, 0}; }

 protected:
  Tile tile(int64_t unit) const {
    const Problem& p = problem_;
    if (!p.channels_last) return {unit * p.x_plane, unit * p.y_plane, 1, 1};
    const int64_t first_plane = unit / tiles_per_image_ * p.channels;
    const int64_t channel = unit % tiles_per_image_ * lanes_;
    return {first_plane * p.x_plane + channel, first_plane * p.y_plane + channel,
            std::min(lanes_, p.channels - channel), p.channels};
  }

  const Problem problem_;
  const int64_t lanes_;
  const int64_t tiles_per_image_;
};

// A plan that computes dX by adding into one tile at a time.
template <class T>
class GradientPlan : public TilePlan {
 public:
  using TilePlan::TilePlan;

  Work work() const final {
    return {TilePlan::work().units, GradientSums<T>::scratch_bytes(problem_.x_plane * lanes_)};
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const final {
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const Tile current = tile(unit);
      GradientSums<T> sums(current, problem_.x_plane, tensors.dx, scratch);
      if (!add_tile(tensors, current, sums)) return false;
      sums.finish();
    }
    return true;
  }

 private:
  virtual bool add_tile(const Tensors& tensors, const Tile& tile, GradientSums<T>& sums) const = 0;
};

template <template <class> class Kernel>
Plan* plan_for_type(const Problem& problem, const Tuning& tuning) {
  return with_real_type(problem.type,
                        [&](auto zero) -> Plan* { return new Kernel<decltype(zero)>(problem, tuning); });
}

}  // namespace poolgrad::pooling::general
