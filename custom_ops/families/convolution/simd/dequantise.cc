// Turns a block of quantised weights into floats, on its way into a product's panels.
#include "families/convolution/simd/levels.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

// value(row, column) gives a vector of levels as floats.
template <int Bits, class Value>
POOLGRAD_INLINE void dequantise_with(const Levels format, const Call& call, Range rows, Range columns,
                                     gemm::View<float> to, Value value) {
  const int64_t end = columns.end / kL * kL, first_block = columns.begin / format.block_columns;
  for (int64_t i = 0; i < length(rows); ++i) {
    const LevelRow row(format, call, rows.begin + i);
    float* weights = to[i];
    int64_t column = columns.begin;
    for (; format.block_columns == 1 && column < end; column += kL, weights += kL) {
      const Floats zero = format.zeros == Zeros::Real     ? load_as<Floats>(row.zeros + column * kSize<float>)
                          : format.zeros == Zeros::Packed ? real(load_levels<Bits>(row.zeros, column))
                                                          : splat(row.zero(0));
      store(weights, (value(row, column) - zero) * load(row.scales + column));
    }
    for (int64_t block = first_block; column < end; ++block) {
      const Floats zero = splat(row.zero(block)), scale = splat(row.scales[block]);
      for (const int64_t last = min(end, (block + 1) * format.block_columns); column < last;
           column += kL, weights += kL)
        store(weights, (value(row, column) - zero) * scale);
    }
    for (int64_t lane = 0; column < columns.end && lane < kL; ++lane)
      weights[lane] = column + lane < columns.end ? row[column + lane] : 0;
  }
}

template <int Bits>
void dequantise_as(const Levels& format, const Call& call, Range rows, Range columns, gemm::View<float> to) {
  const int sign = Bits == 8 && format.is_signed ? 128 : 0;
  dequantise_with<Bits>(format, call, rows, columns, to, [=](const LevelRow& row, int64_t column) {
    return real((load_levels<Bits>(row.levels, column) ^ sign) - sign);
  });
}

void look_up(const Levels& format, const Call& call, Range rows, Range columns, gemm::View<float> to) {
  dequantise_with<4>(format, call, rows, columns, to, [](const LevelRow& row, int64_t column) {
    const Ints<float> levels = load_levels<4, true>(row.levels, column);
    Floats values = permute(load(row.codes), levels);
    for (int first = kL; first < 16; first += kL)
      values = levels < first ? values : permute(load(row.codes + first), levels);
    return values;
  });
}

}  // namespace

void dequantise(const Levels& format, const Call& call, Range rows, Range columns, gemm::View<float> to) {
  const auto convert = format.has_codes   ? look_up
                       : format.bits == 2 ? dequantise_as<2>
                       : format.bits == 4 ? dequantise_as<4>
                                          : dequantise_as<8>;
  convert(format, call, rows, columns, to);
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
