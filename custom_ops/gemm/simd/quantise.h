// Rounds a run of an operand to int16, in the order in which the tile reads it. One pass finds each line's
// scale, and a second one rounds.
#pragma once

#include "gemm/simd/int16_tile.h"
#include "gemm/simd/transpose.h"
#include "simd/functions.h"
#include "simd/spans.h"

namespace poolgrad::gemm::POOLGRAD_ISA {

// The largest magnitude and the sum of squares, in each lane. The sum starts clear of the denormal numbers.
struct Size {
  POOLGRAD_INLINED void add(Floats x) {
    largest = larger((Floats)((Words)x & 0x7fffffff), largest);
    squares = multiply_add(x, x, squares);
  }

  POOLGRAD_INLINED static Size merged(const Size& a, const Size& b) {
    return {larger(a.largest, b.largest), a.squares + b.squares};
  }

  Floats largest = {}, squares = splat(0x1p-110F);
};

// `a` and `b` each hold Run lines in turn. The result holds those of both, in half as many lanes each.
template <int Run>
POOLGRAD_INLINE Size folded(const Size& a, const Size& b) {
  return Size::merged(
      {shuffle<Runs<Run, 0>>(a.largest, b.largest), shuffle<Runs<Run, 0>>(a.squares, b.squares)},
      {shuffle<Runs<Run, 1>>(a.largest, b.largest), shuffle<Runs<Run, 1>>(a.squares, b.squares)});
}

// Folds `Count` sizes into one. Each holds `Lines` lines in turn.
template <int Count, int Lines>
POOLGRAD_INLINE Size across(const Size* sizes) {
  if constexpr (Count == 1) {
    return sizes[0];
  } else {
    return folded<Lines * Count / 2>(across<Count / 2, Lines>(sizes),
                                     across<Count / 2, Lines>(sizes + Count / 2));
  }
}

// Lines that are measured together, and read again from the cache: those of a source along the lines, and of
// one across them.
constexpr int64_t kLinesAlong = kLanes<float>, kLinesAcross = 256;

template <class E, bool Along, Layout To>
class Quantiser {
 public:
  static constexpr int64_t kL = kLanes<float>, kMostLines = Along ? kLinesAlong : kLinesAcross;

  // `lines` is a range of the source and of the target, which begins at a whole vector.
  Quantiser(View<const E> source, Range lines, int64_t depth, const Quantised& to, float* sums)
      : from_(Along ? source.from(lines.begin, 0) : source.from(0, lines.begin)),
        first_(lines.begin),
        lines_(length(lines)),
        depth_(depth),
        steps_(steps_for(depth)),
        to_(to),
        sums_(sums ? sums + lines.begin : nullptr) {}

  POOLGRAD_NOINLINE void run() const {
    Size sizes[kMostLines / kL];
    Along ? measure_along(sizes[0]) : measure_across(sizes);
    float scales[kMostLines];
    Floats extremes = {};
    for (int64_t line = 0; line < lines_; line += kL) {
      const Size& size = sizes[line / kL];
      const Floats unit = larger(size.largest * (to_.to_terms ? 1 / 16383.0F : 1 / 32767.0F),
                                 square_root(size.squares) * (1 / 46000.0F));
      store(scales + line, 1 / unit);
      store(to_.roots + first_ + line, square_root(unit));
      extremes += root_of_correction(size.largest) == 1 ? Floats{} : splat(1.0F);
    }
    if (sum_of_lanes(extremes) > 0) return run_corrected(sizes);
    Along ? round_along(scales) : round_across(scales);
  }

 private:
  // Squares of very large and very small numbers leave float32's range. Such lines are first multiplied by
  // the square of this power of two.
  POOLGRAD_INLINED static Floats root_of_correction(Floats largest) {
    const auto is_small = (largest < 0x1p-40F) & (largest > 0);
    const auto is_large = (largest > 0x1p50F) & (largest < __builtin_inff());
    return is_small ? splat(0x1p40F) : is_large ? splat(0x1p-40F) : splat(1.0F);
  }

  POOLGRAD_NOINLINE void run_corrected(const Size* sizes) const {
    float roots[kMostLines];
    for (int64_t line = 0; line < lines_; line += kL)
      store(roots + line, root_of_correction(sizes[line / kL].largest));
    const Scratch memory(lines_ * depth_ * kSize<float>);
    const View<float> copy = {memory.as<float>(), Along ? depth_ : lines_};
    for (int64_t i = 0; i < (Along ? lines_ : depth_); ++i) {
      for (int64_t j = 0; j < copy.pitch; ++j)
        copy[i][j] = widen(from_[i][j]) * (roots[Along ? i : j] * roots[Along ? i : j]);
    }
    Quantiser<float, Along, To> corrected(copy, {0, lines_}, depth_, to_, nullptr);
    corrected.first_ = first_;
    corrected.run();
    for (int64_t line = 0; line < lines_; ++line) to_.roots[first_ + line] /= roots[line];
  }

  // The vector at `at` of a row that is zero from `end` on.
  POOLGRAD_INLINED static Floats load_up_to(const E* row, int64_t at, int64_t end) {
    if (at + kL <= end) return load(row + at);
    return at < end ? load_first(row + at, static_cast<int>(end - at)) : Floats{};
  }

  // Lines beyond the last repeat it.
  POOLGRAD_INLINED void point_at_four(int64_t line, const E* (&rows)[4]) const {
    POOLGRAD_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = from_[min(line + i, lines_ - 1)];
  }

  POOLGRAD_INLINED void measure_along(Size& all) const {
    Size quads[kL / 4];
    for (int64_t line = 0; line < kL; line += 4) {
      const E* rows[4];
      point_at_four(line, rows);
      Size sizes[4];
      int64_t k = 0;
      for (; k + kL <= depth_; k += kL) {
        POOLGRAD_UNROLL
        for (int i = 0; i < 4; ++i) sizes[i].add(load(rows[i] + k));
      }
      if (k < depth_) {
        POOLGRAD_UNROLL
        for (int i = 0; i < 4; ++i) sizes[i].add(load_up_to(rows[i], k, depth_));
      }
      quads[line / 4] = across<4, 1>(sizes);
    }
    all = across<kL / 4, 4>(quads);
  }

  // Several rows at a time spare loads and stores of the sizes.
  POOLGRAD_INLINED void measure_across(Size* sizes) const {
    const auto add = [&](auto count, int64_t k) POOLGRAD_INLINED {
      const View<const E> rows = from_.from(k, 0);
      for_each_vector({0, lines_}, [&](auto at) POOLGRAD_INLINED {
        Size size = sizes[at.offset / kL];
        POOLGRAD_UNROLL
        for (int i = 0; i < count.value; ++i) size.add(at.load(rows[i]));
        sizes[at.offset / kL] = size;
      });
      if (!sums_) return;
      for_each_vector({0, lines_}, [&, sums = sums_](auto at) POOLGRAD_INLINED {
        Floats sum = at.load(rows[0]);
        POOLGRAD_UNROLL
        for (int i = 1; i < count.value; ++i) sum += at.load(rows[i]);
        at.store(sums, k == 0 ? sum : sum + at.load(sums));
      });
    };
    int64_t k = 0;
    for (; k + 8 <= depth_; k += 8) add(Constant<8>{}, k);
    for (; k < depth_; ++k) add(Constant<1>{}, k);
  }

  POOLGRAD_INLINED static uint32_t* address(const Quantised& to, uint64_t line, int64_t step) {
    if constexpr (To == Layout::Rows) return to.words + line * to.pitch + step;
    return to.words + line / kInt16Columns * kInt16Columns * to.pitch + step * kInt16Columns +
           line % kInt16Columns;
  }

  // Stores the vectors of four lines if `Along`, and else those of four steps, from `first` on.
  POOLGRAD_INLINED static void store_four(uint32_t* first, int64_t pitch, Floats (&words)[4]) {
    const int64_t spacing = To == Layout::Rows ? pitch : kInt16Columns;
    constexpr bool kTransposes = Along != (To == Layout::Rows);
    if constexpr (kTransposes) transpose_quads(words);
    POOLGRAD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kTransposes) {
        store_quads(words[i], [&](int quad) POOLGRAD_INLINED { return first + (4 * quad + i) * spacing; });
      } else {
        store_as(first + i * spacing, words[i]);
      }
    }
  }

  POOLGRAD_INLINED void round_along(const float* scales) const {
    const Quantised to = to_;
    const int64_t steps = steps_, depth = depth_;
    for (int64_t line = 0; line < lines_; line += 4) {
      const E* rows[4];
      point_at_four(line, rows);
      Floats factors[4];
      POOLGRAD_UNROLL
      for (int i = 0; i < 4; ++i) factors[i] = splat(scales[line + i]);
      uint32_t* const first = address(to, first_ + line, 0);
      const auto round = [&](int64_t step, auto read) POOLGRAD_INLINED {
        Floats words[4];
        POOLGRAD_UNROLL
        for (int i = 0; i < 4; ++i)
          words[i] = (Floats)round_to_pairs(read(rows[i], step), read(rows[i], steps + step), factors[i]);
        store_four(first + step * (To == Layout::Rows ? 1 : kInt16Columns), to.pitch, words);
      };
      int64_t step = 0;
      for (; steps + step + kL <= depth; step += kL)
        round(step, [](const E* row, int64_t k) POOLGRAD_INLINED { return load(row + k); });
      for (; step < steps; step += kL)
        round(step, [&](const E* row, int64_t k) POOLGRAD_INLINED { return load_up_to(row, k, depth); });
    }
  }

  POOLGRAD_INLINED void round_across(const float* scales) const {
    const Quantised to = to_;
    const View<const E> from = from_;
    const int64_t steps = steps_, depth = depth_, first = first_;
    for (int64_t step = 0; step < steps; step += 4) {
      const auto round = [&](auto read) POOLGRAD_INLINED {
        for_each_vector({0, lines_}, [&](auto at) POOLGRAD_INLINED {
          const Floats scale = load(scales + at.offset);
          Floats words[4];
          POOLGRAD_UNROLL
          for (int i = 0; i < 4; ++i)
            words[i] = (Floats)round_to_pairs(read(at, step + i), read(at, steps + step + i), scale);
          store_four(address(to, first + at.offset, step), to.pitch, words);
        });
      };
      if (steps + step + 4 <= depth) {
        round([&](auto at, int64_t k) POOLGRAD_INLINED { return at.load(from[k]); });
      } else {
        round([&](auto at, int64_t k) POOLGRAD_INLINED { return k < depth ? at.load(from[k]) : Floats{}; });
      }
    }
  }

  template <class, bool, Layout>
  friend class Quantiser;

  View<const E> from_;
  int64_t first_, lines_, depth_, steps_;
  Quantised to_;
  float* sums_;
};

template <class E, bool Along, Layout To>
void quantise_as(const Source& source, int64_t lines, int64_t depth, const Quantised& to) {
  const View<const E> from = {static_cast<const E*>(source.data), source.pitch};
  constexpr int64_t kMost = Quantiser<E, Along, To>::kMostLines;
  for (int64_t line = 0; line < lines; line += kMost) {
    Quantiser<E, Along, To>(from, {line, min(lines, line + kMost)}, depth, to, source.sums).run();
  }
}

template <Layout To>
void quantise_to(const Source& source, int64_t lines, int64_t depth, const Quantised& to) {
  if (source.is_along_lines) return quantise_as<float, true, To>(source, lines, depth, to);
  if (source.type == ElementType::BFloat16) return quantise_as<BFloat16, false, To>(source, lines, depth, to);
  quantise_as<float, false, To>(source, lines, depth, to);
}

inline void quantise(const Source& source, int64_t lines, int64_t depth, Layout layout, const Quantised& to) {
  layout == Layout::Rows ? quantise_to<Layout::Rows>(source, lines, depth, to)
                         : quantise_to<Layout::Panels>(source, lines, depth, to);
}

}  // namespace poolgrad::gemm::POOLGRAD_ISA
