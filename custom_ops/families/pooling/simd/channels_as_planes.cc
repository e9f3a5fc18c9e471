// Channels last with two or three channels, which would leave most of a vector idle, as in a colour image.
//
// An image is taken apart into planes, the channels-first kernel runs on those, and its result is put
// together.
#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// A vector's worth of cells is `Channels` vectors in either order. This picks the lanes of vector `To` of
// one order from the other's first two vectors, or else completes that from its third.
template <bool ToPlanes, int Channels, int To, bool Third>
struct Picks {
  static constexpr int source(int lane) {
    constexpr int kL = kLanes<float>;
    const int in_image = To * kL + lane;
    const int from = ToPlanes ? lane * Channels + To : in_image % Channels * kL + in_image / Channels;
    if (from < 2 * kL) return Third ? lane : from;
    return Third ? from - kL : lane;
  }
};

template <bool ToPlanes, int Channels, int... To>
POOLGRAD_INLINE void reorder_vectors(uint32_t* to, const uint32_t* from, int64_t cells, int64_t cell,
                                     std::integer_sequence<int, To...> /*vectors*/) {
  const auto offset = [&](bool in_planes, int i) {
    return in_planes ? i * cells + cell : cell * Channels + i * kLanes<float>;
  };
  const Floats given[] = {load_as<Floats>(from + offset(!ToPlanes, To))...};
  (store_as(to + offset(ToPlanes, To),
            shuffle<Picks<ToPlanes, Channels, To, true>>(
                shuffle<Picks<ToPlanes, Channels, To, false>>(given[0], given[1]), given[Channels - 1])),
   ...);
}

template <bool ToPlanes, int Channels, class E>
POOLGRAD_NOINLINE void reorder(E* __restrict to, const E* from, int64_t cells) {
  int64_t cell = 0;
  if constexpr (sizeof(E) == 4) {
    for (; cell + kLanes<float> <= cells; cell += kLanes<float>) {
      reorder_vectors<ToPlanes, Channels>(to, from, cells, cell, std::make_integer_sequence<int, Channels>{});
    }
  }
  for (; cell < cells; ++cell) {
    for (int channel = 0; channel < Channels; ++channel) {
      const int64_t in_planes = channel * cells + cell, in_image = cell * Channels + channel;
      std::memcpy(to + (ToPlanes ? in_planes : in_image), from + (ToPlanes ? in_image : in_planes),
                  sizeof(E));
    }
  }
}

template <bool ToPlanes, class E>
void reorder(E* to, const E* from, int64_t cells, int64_t channels) {
  channels == 2 ? reorder<ToPlanes, 2>(to, from, cells) : reorder<ToPlanes, 3>(to, from, cells);
}

// `E` has the size of an element.
template <class E>
class ChannelsAsPlanes final : public Kernel {
 public:
  ChannelsAsPlanes(const Job& job, PoolPlan* inner) : Kernel(job) {
    inner_.plan = inner;
    units_ = job.planes;
    for_inner_ = reserve<char>(inner->work().scratch_bytes);
    x_ = reserve<E>(job.cell * job.x_plane);
    y_ = reserve<E>(job.cell * job.y_plane);
    positions_ = reserve<uint8_t>(job.cell * job.y_plane);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    Tensors planes = {};
    if (tensors.dx) planes.dx = x_.in(scratch);
    if (tensors.y) planes.y = y_.in(scratch);
    if (tensors.positions_out) planes.positions_out = positions_.in(scratch);
    for (int64_t image = units.begin; image < units.end; ++image) {
      planes.x = read(tensors.x, image, job_.x_plane, x_.in(scratch));
      planes.dy = read(tensors.dy, image, job_.y_plane, y_.in(scratch));
      planes.positions = read(tensors.positions, image, job_.y_plane, positions_.in(scratch));
      if (!inner_->run_units(planes, {0, inner_->work().units}, for_inner_.in(scratch))) return false;
      write(tensors.dx, image, job_.x_plane, x_.in(scratch));
      write(tensors.y, image, job_.y_plane, y_.in(scratch));
      write(tensors.positions_out, image, job_.y_plane, positions_.in(scratch));
    }
    return true;
  }

 private:
  template <class Element>
  const Element* read(const void* tensor, int64_t image, int64_t cells, Element* planes) const {
    if (!tensor) return nullptr;
    reorder<true>(planes, static_cast<const Element*>(tensor) + image * cells * job_.cell, cells, job_.cell);
    return planes;
  }

  template <class Element>
  void write(void* tensor, int64_t image, int64_t cells, const Element* planes) const {
    if (tensor)
      reorder<false>(static_cast<Element*>(tensor) + image * cells * job_.cell, planes, cells, job_.cell);
  }

  OwnedPlan inner_;
  Slot<char> for_inner_;
  Slot<E> x_, y_;
  Slot<uint8_t> positions_;
};

}  // namespace

PoolPlan* channels_as_planes(const Job& job) {
  constexpr int64_t kSmallestPlane = 64, kLargestImage = 1 << 21;
  if (job.cell > 3 || job.type == ElementType::Float64 || job.x_plane < kSmallestPlane) return nullptr;
  const Job cut = job.x_plane * job.cell > kLargestImage ? with_smallest_planes(job) : job;
  if (max(cut.x_plane, cut.y_plane) * cut.cell > kLargestImage) return nullptr;

  Job planes = cut;
  planes.planes = cut.cell;
  planes.cell = 1;
  planes.streams = false;
  PoolPlan* const inner = plan_job(planes);
  if (!inner) return nullptr;
  if (job.type == ElementType::Float32) return new ChannelsAsPlanes<uint32_t>(cut, inner);
  return new ChannelsAsPlanes<uint16_t>(cut, inner);
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
