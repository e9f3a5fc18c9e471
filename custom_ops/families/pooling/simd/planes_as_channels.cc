// Any op but the scatter by indices, channels first, on planes whose rows would leave most of a vector idle.
//
// A group of planes is transposed in the cache, so that it is one small image with channels last. That
// layout's kernel fills its vectors whatever the window, and its result is transposed back.
#include "families/pooling/simd/kernel.h"

namespace poolgrad::pooling::POOLGRAD_ISA {
namespace {

// Transposing goes by squares with rows of this size, the widest that every CPU interleaves in one step.
constexpr int kRowBytes = 16;

// Calls emit(i, column i) for the square whose rows lie `pitch` apart.
template <class E, class Emit>
POOLGRAD_INLINE void transpose_square(const E* from, int64_t pitch, Emit emit) {
  constexpr int side = kRowBytes / sizeof(E);
  using Row = Vec<E, side>;
  Row rows[side];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) rows[i] = load_as<Row>(from + i * pitch);
#pragma GCC unroll 4
  for (int round = 1; round < side; round *= 2) {
    Row mixed[side];
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; ++i) {
      mixed[2 * i] = shuffle<Interleaved<side, 0>>(rows[i], rows[i + side / 2]);
      mixed[2 * i + 1] = shuffle<Interleaved<side, 1>>(rows[i], rows[i + side / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) emit(i, rows[i]);
}

// From [planes, cells] to [cells, planes]. Reads less than a row too much, and writes less than a square's
// rows.
template <class E>
POOLGRAD_NOINLINE void planes_to_channels(E* __restrict to, const E* from, int64_t planes, int64_t cells,
                                          Prefetch next) {
  constexpr int side = kRowBytes / sizeof(E);
  for (int64_t plane = 0; plane < planes; plane += side) {
    for (int64_t cell = 0; cell < cells; cell += side) {
      E* corner = to + cell * planes + plane;
      transpose_square(from + plane * cells + cell, cells,
                       [&](int i, auto row) POOLGRAD_INLINED { store_as(corner + i * planes, row); });
      next.advance<ceil_div(side * kRowBytes, kCacheLine)>();
    }
  }
}

// The way back, with the overruns exchanged. A plane's last square runs into the next plane, so it goes
// first.
template <class E>
POOLGRAD_NOINLINE void channels_to_planes(E* __restrict to, const E* from, int64_t planes, int64_t cells,
                                          Prefetch next) {
  constexpr int side = kRowBytes / sizeof(E);
  for (int64_t plane = 0; plane < planes; plane += side) {
    for (int64_t cell = (cells - 1) / side * side; cell >= 0; cell -= side) {
      E* corner = to + plane * cells + cell;
      transpose_square(from + cell * planes + plane, planes,
                       [&](int i, auto row) POOLGRAD_INLINED { store_as(corner + i * cells, row); });
      next.advance<ceil_div(side * kRowBytes, kCacheLine)>();
    }
  }
}

template <class T>
class PlanesAsChannels final : public Kernel {
  using Element = Bits<T>;

  // One tensor's room in scratch memory.
  template <class E>
  struct Staging {
    int64_t cells;
    Slot<E> planes, channels;
  };

 public:
  explicit PlanesAsChannels(const Job& job) : Kernel(job) {
    const int64_t wanted = max(4 * kLanes<Wide<T>>, job.tile_cells / max(job.x_plane, job.y_plane));
    while (2 * group() <= min(wanted, job.planes)) ++group_bits_;
    units_ = ceil_div(job.planes, group());

    Job image = job;
    image.planes = 1;
    image.cell = group();
    image.tile_cells = group() * max(job.x_plane, job.y_plane);
    image.streams = false;
    inner_.plan = plan_job(image);
    for_inner_ = reserve<char>(inner_->work().scratch_bytes);
    x_ = staging<Element>(job.x_plane);
    y_ = staging<Element>(job.y_plane);
    positions_ = staging<uint8_t>(job.y_plane);
    indices_ = reserve<int64_t>(job.op == Op::AdaptiveMaxPool ? group() * job.y_plane : 0);
  }

  bool run_units(const Tensors& tensors, Range units, void* scratch) const override {
    const int64_t end = min(job_.planes, units.end * group());
    const auto output = [&](auto* tensor, const auto& room, bool streams) {
      return Output(tensor, end * room.cells - kRowBytes, room.planes.in(scratch), streams);
    };
    auto dx = output(static_cast<Element*>(tensors.dx), x_, job_.streams);
    auto y = output(static_cast<Element*>(tensors.y), y_, job_.streams);
    auto positions = output(tensors.positions_out, positions_, false);

    Tensors image = {};
    image.dx = x_.channels.in(scratch);
    image.y = y_.channels.in(scratch);
    image.positions_out = positions_.channels.in(scratch);
    image.indices_out = indices_.in(scratch);
    for (int64_t plane = units.begin * group(); plane < end; plane += group()) {
      image.x = read(static_cast<const Element*>(tensors.x), x_, plane, scratch);
      image.dy = read(static_cast<const Element*>(tensors.dy), y_, plane, scratch);
      image.positions = read(tensors.positions, positions_, plane, scratch);
      if (!inner_->run_units(image, {0, inner_->work().units}, for_inner_.in(scratch))) return false;
      if (tensors.dx) write(dx, x_, plane, scratch);
      if (tensors.y) write(y, y_, plane, scratch);
      if (tensors.positions_out) write(positions, positions_, plane, scratch);
      if (tensors.indices_out) renumber(tensors.indices_out, image.indices_out, plane);
    }
    return true;
  }

 private:
  int64_t group() const { return int64_t{1} << group_bits_; }

  int64_t planes_from(int64_t plane) const { return min(group(), job_.planes - plane); }

  template <class E>
  Staging<E> staging(int64_t cells) {
    return {cells, reserve<E>(group() * cells + kRowBytes), reserve<E>(group() * (cells + kRowBytes))};
  }

  template <class E>
  int64_t squares(const Staging<E>& room) const {
    return group() * kSize<E> / kRowBytes * ceil_div(room.cells * kSize<E>, kRowBytes);
  }

  template <class E>
  const E* read(const E* tensor, const Staging<E>& room, int64_t plane, void* scratch) const {
    if (!tensor) return nullptr;
    const int64_t offset = plane * room.cells, count = group() * room.cells;
    const int64_t real = planes_from(plane) * room.cells;
    const E* from = tensor + offset;
    if (offset + count + kRowBytes > job_.planes * room.cells) {
      // The last group is made up with copies of its planes, whose positions are as sound as theirs.
      E* const filled = room.planes.in(scratch);
      for (int64_t done = 0; done < count; done += real) {
        std::memcpy(filled + done, from, min(real, count - done) * sizeof(E));
      }
      from = filled;
    }
    if (room.cells == 1) return from;
    planes_to_channels(room.channels.in(scratch), from, group(), room.cells,
                       {tensor + offset + real, count, squares(room)});
    return room.channels.in(scratch);
  }

  template <class E>
  void write(Output<E>& output, const Staging<E>& room, int64_t plane, void* scratch) const {
    E* to = output.open(plane * room.cells, planes_from(plane) * room.cells);
    if (room.cells == 1) return output.close_from(room.channels.in(scratch));
    channels_to_planes(to, room.channels.in(scratch), group(), room.cells, output.next_tile(squares(room)));
    output.close();
  }

  // From indices into the image to indices into X.
  void renumber(int64_t* to, const int64_t* from, int64_t first_plane) const {
    const int64_t planes = group(), windows = job_.y_plane, cells = job_.x_plane, bits = group_bits_;
    to += first_plane * windows;
    for (int64_t plane = 0, real = planes_from(first_plane); plane < real; ++plane) {
      for (int64_t window = 0; window < windows; ++window) {
        *to++ = (first_plane + plane) * cells + (from[window * planes + plane] >> bits);
      }
    }
  }

  int group_bits_ = 4;  // a group holds whole squares of bytes
  OwnedPlan inner_;
  Slot<char> for_inner_;
  Staging<Element> x_, y_;
  Staging<uint8_t> positions_;
  Slot<int64_t> indices_;
};

// Whether the op's own kernel would spend its time on loose ends: few cells or windows in a row, a stride
// that it must gather cell by cell, or adaptive windows that are finished one at a time.
bool has_loose_ends(const Job& job) {
  const Windows width(job, kWidth);
  if (is_gradient(job.op)) return width.size <= 4;
  if (width.adaptive) return job.x_plane <= max(128, 24 * job.y_plane);
  return width.stride > 4 || width.output <= (job.rank > 1 ? 2 + width.stride : 3);
}

}  // namespace

PoolPlan* planes_as_channels(const Job& job) {
  constexpr int64_t kLargestPlane = 1024;  // a group of these still fits the cache
  if (!has_loose_ends(job)) return nullptr;
  const Job cut = job.x_plane > kLargestPlane / 4 ? with_smallest_planes(job) : job;
  return max(cut.x_plane, cut.y_plane) <= kLargestPlane ? make_kernel<PlanesAsChannels>(cut) : nullptr;
}

}  // namespace poolgrad::pooling::POOLGRAD_ISA
