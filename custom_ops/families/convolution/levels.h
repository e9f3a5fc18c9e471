// A matrix of weights stored as small integers. Each stands for (level - zero) * scale.
#pragma once

#include "core/plan.h"

namespace poolgrad::convolution {

enum class Zeros { Middle, Packed, Real };

// A row begins at a whole byte, and fills each byte from its low bits up. Packed zeros lie in the same way.
// With a code book the high bits come first, and a level stands for codes[level] * scale.
struct Levels {
  int64_t bits;  // 0 if the weights are float32
  bool is_signed, has_codes;
  Zeros zeros;
  int64_t rows, columns, row_bytes;
  int64_t block_rows, block_columns;  // that share a scale and a zero
  int64_t scales_in_row, zero_row_bytes;
};

// One row, from the inputs of a QuantizedProduct.
class LevelRow {
 public:
  POOLGRAD_INLINED LevelRow(const Levels& format, const Call& call, int64_t row)
      : format(format),
        levels(call.input<uint8_t>(1) + row * format.row_bytes),
        scales(call.input<float>(3) + block_of(format, row) * format.scales_in_row),
        zeros(call.input<uint8_t>(4) + block_of(format, row) * format.zero_row_bytes),
        codes(call.input<float>(5)) {}

  POOLGRAD_INLINED float zero(int64_t block) const {
    if (format.zeros == Zeros::Real) return reinterpret_cast<const float*>(zeros)[block];
    if (format.zeros == Zeros::Packed) return static_cast<float>(unpacked(zeros, block));
    return format.is_signed || format.has_codes ? 0 : static_cast<float>(1 << (format.bits - 1));
  }

  POOLGRAD_INLINED float operator[](int64_t column) const {
    const int64_t block = column / format.block_columns;
    const int level = unpacked(levels, format.has_codes ? column ^ 1 : column);
    const float value =
        format.has_codes ? codes[level] : static_cast<float>(format.is_signed ? (level ^ 128) - 128 : level);
    return (value - zero(block)) * scales[block];
  }

  const Levels& format;
  const uint8_t* levels;
  const float* scales;
  const uint8_t* zeros;
  const float* codes;

 private:
  // A division for each row would show in the time.
  POOLGRAD_INLINED static int64_t block_of(const Levels& format, int64_t row) {
    return format.block_rows == 1 ? row : row / format.block_rows;
  }

  POOLGRAD_INLINED int unpacked(const uint8_t* bytes, int64_t index) const {
    return bytes[index * format.bits >> 3] >> (index * format.bits & 7) & ((1 << format.bits) - 1);
  }
};

}  // namespace poolgrad::convolution
