// Takes quantised weights straight to a product's int16 panels. The scales alone bound a run's norm, which
// saves a pass for about one bit.
#include "families/convolution/simd/levels.h"
#include "gemm/simd/int16_tile.h"
#include "gemm/simd/transpose.h"
#include "simd/functions.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

using namespace gemm::POOLGRAD_ISA;

// The blocks that a run passes through, for a vector of lines or of their blocks.
class Blocks {
 public:
  explicit Blocks(int bits) : top_(static_cast<float>((1 << bits) - 1)) {}

  POOLGRAD_INLINED void add(Floats scale, Floats zero) {
    scales[count_] = scale;
    zeros[count_] = zero;
    largest_ = larger(reach(count_++), largest_);
  }

  // Returns what one integer stands for, and divides the scales by it. A block has at most `width` levels.
  POOLGRAD_INLINED Floats normalise(int64_t width) {
    const Floats inverse = 1 / largest_;
    Floats squares = {};
    for (int64_t i = 0; i < count_; ++i)
      squares = multiply_add(reach(i) * inverse, reach(i) * inverse, squares);
    const Floats share =
        larger(splat(1 / 16383.0F), square_root(squares * static_cast<float>(width)) * (1 / 46000.0F));
    const Floats factor = inverse / share;
    for (int64_t i = 0; i < count_; ++i) scales[i] *= factor;
    return largest_ * share;
  }

  Floats scales[gemm::kMostInRun], zeros[gemm::kMostInRun];

 private:
  POOLGRAD_INLINED Floats reach(int64_t i) const {
    return magnitude(scales[i]) * larger(top_ - zeros[i], zeros[i]);
  }

  float top_;
  int64_t count_ = 0;
  Floats largest_ = splat(0x1p-100F);
};

// The lines are a panel of W's rows. They are transposed while they are still packed.
template <int Bits>
void round_rows(const Levels format, const Call& call, Range lines, Range depths, const gemm::Quantised& to) {
  constexpr int64_t kInWord = 32 / Bits;
  const int64_t words = length(depths) / kInWord, steps = length(depths) / 2, width = format.block_columns;
  const Range passed = {depths.begin / width, ceil_div(depths.end, width)};
  for (int64_t line = lines.begin; line < lines.end; line += kL) {
    const auto row = [&](int lane)
                         POOLGRAD_INLINED { return LevelRow(format, call, min(line + lane, lines.end - 1)); };
    Blocks blocks(Bits);
    for (int64_t block = passed.begin; block < passed.end; ++block) {
      blocks.add(from_lanes<float>([&](int lane) POOLGRAD_INLINED { return row(lane).scales[block]; }),
                 format.zeros == Zeros::Middle
                     ? splat(row(0).zero(0))
                     : from_lanes<float>([&](int lane) POOLGRAD_INLINED { return row(lane).zero(block); }));
    }
    store(to.roots + line - lines.begin, square_root(blocks.normalise(min(width, length(depths)))));

    Floats packed[gemm::kMostInRun / kInWord / kL + 1][kL];
    for (int64_t word = 0; word < words; word += kL) {
      Floats(&square)[kL] = packed[word / kL];
      for (int lane = 0; lane < kL; ++lane) {
        const uint8_t* const from = row(lane).levels + depths.begin / (8 / Bits) + 4 * word;
        const int64_t left = call.input<uint8_t>(1) + format.rows * format.row_bytes - from;
        left >= kVectorBytes ? std::memcpy(&square[lane], from, kVectorBytes)
                             : std::memcpy(&(square[lane] = Floats{}), from, left);
      }
      transpose_vectors(square);
    }
    // Each half of the run goes through its blocks.
    int64_t block[2] = {0, (depths.begin + steps) / width - passed.begin};
    int64_t left[2] = {width - depths.begin % width, width - (depths.begin + steps) % width};
    uint32_t* out = to.words + (line - lines.begin);
    for (int64_t word = 0; word < words / 2; ++word) {
      const auto half = [&](int i, int place) POOLGRAD_INLINED {
        const uint64_t at = word + i * (words / 2);
        const Words levels = (Words)packed[at / kL][at % kL] >> place * Bits & ((1 << Bits) - 1);
        return (real((Ints<float>)levels) - blocks.zeros[block[i]]) * blocks.scales[block[i]];
      };
      Words pairs[kInWord];
      POOLGRAD_UNROLL
      for (int place = 0; place < kInWord; ++place)
        pairs[place] = round_to_pairs(half(0, place), half(1, place), splat(1.0F));
      POOLGRAD_UNROLL
      for (int place = 0; place < kInWord; ++place, out += kInt16Columns) store_as(out, pairs[place]);
      for (int i = 0; i < 2; ++i) {
        left[i] -= kInWord;
        if (left[i] == 0) left[i] = width, ++block[i];
      }
    }
  }
}

// The lines are a panel of W's columns. Those of one block share their unit.
template <int Bits>
void round_columns(const Levels format, const Call& call, Range lines, Range depths,
                   const gemm::Quantised& to) {
  const int64_t steps = length(depths) / 2, first = lines.begin / format.block_columns;
  const int count = static_cast<int>(ceil_div(lines.end, format.block_columns) - first);
  Blocks blocks(Bits);
  for (int64_t k = depths.begin; k < depths.end; ++k) {
    const LevelRow row(format, call, k);
    const auto zero = [&](int lane) POOLGRAD_INLINED { return lane < count ? row.zero(first + lane) : 0; };
    blocks.add(load_first(row.scales + first, count),
               format.zeros == Zeros::Middle ? splat(row.zero(0)) : from_lanes<float>(zero));
  }
  const Floats roots = square_root(blocks.normalise(1));
  // Vectors beyond the last line repeat the last one.
  int64_t columns[kInt16Vectors], lanes[kInt16Vectors];
  for (int j = 0; j < kInt16Vectors; ++j) {
    columns[j] = min(lines.begin + j * kL, lines.end - kL);
    lanes[j] = columns[j] / format.block_columns - first;
    store(to.roots + j * kL, splat(roots[lanes[j]]));
  }
  const uint8_t* const levels = LevelRow(format, call, depths.begin).levels;
  uint32_t* out = to.words;
  for (int64_t step = 0; step < steps; ++step) {
    POOLGRAD_UNROLL
    for (int j = 0; j < kInt16Vectors; ++j, out += kL) {
      const auto weights = [&](int64_t k) POOLGRAD_INLINED {
        return (real(load_levels<Bits>(levels + k * format.row_bytes, columns[j])) -
                blocks.zeros[k][lanes[j]]) *
               blocks.scales[k][lanes[j]];
      };
      store_as(out, round_to_pairs(weights(step), weights(steps + step), splat(1.0F)));
    }
  }
}

}  // namespace

bool round_levels(const Problem& problem, const Call& call, Range lines, Range depths,
                  const gemm::Quantised& to) {
  const Levels& format = problem.levels;
  const bool is_usual = format.bits >= 4 && !format.is_signed && !format.has_codes && format.block_rows == 1;
  if (!is_usual || (format.columns | format.block_columns | length(depths)) % 16 != 0 ||
      depths.begin % 8 != 0)
    return false;
  const auto round = problem.transposed ? (format.bits == 4 ? round_rows<4> : round_rows<8>)
                                        : (format.bits == 4 ? round_columns<4> : round_columns<8>);
  for (int64_t line = lines.begin; line < lines.end; line += kInt16Columns)
    round(format, call, {line, min(lines.end, line + kInt16Columns)}, depths, to.from(0, line - lines.begin));
  return true;
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
