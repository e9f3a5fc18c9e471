// Copies and transposes operands into the order in which the products read them.
#include "families/convolution/simd/loops.h"
#include "families/convolution/simd/quads.h"

namespace poolgrad::convolution::POOLGRAD_ISA {
namespace {

// Calls body(elements, packed_at) for each run of up to a vector of columns, with `elements` in the first.
template <class Body>
POOLGRAD_INLINE void for_each_run(const Strip& strip, Body body) {
  for (int64_t column = 0; column < strip.columns; column += kL) {
    for (int64_t run = 0; run < strip.runs; ++run) {
      body(column, column * strip.column_stride + run * strip.run_stride,
           strip.packed_at + run * strip.length);
    }
  }
}

}  // namespace

// Several rows at a time, so that their cache misses overlap.
void copy_rows(Rows<const float> from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces) {
  constexpr int kTogether = 4;
  for (int64_t row = 0; row < rows; row += kTogether) {
    const float* sources[kTogether];
    float* targets[kTogether];
    for (int j = 0; j < kTogether; ++j) {
      sources[j] = from.data + from.at[min(row + j, rows - 1)];
      targets[j] = to + min(row + j, rows - 1) * pitch;
    }
    const int64_t ahead = from.at[min(row + 2 * kTogether, rows - 1)] - from.at[row];
    for (const Piece& piece : pieces) {
      int64_t source = piece.from, target = piece.to;
      const int64_t end = source + piece.count;
      for (; source + kL <= end; source += kL, target += kL) {
        for (int j = 0; j < kTogether; ++j) {
          prefetch(sources[j], source + ahead);
          store(targets[j] + target, load(sources[j] + source));
        }
      }
      if (source == end) continue;
      for (int j = 0; j < kTogether; ++j)
        store(targets[j] + target, load_first(sources[j] + source, static_cast<int>(end - source)));
    }
  }
}

// Lanes beyond the last column repeat it.
void pack_strip(const Strip& strip, const float* weights, float* packed) {
  const int64_t length = strip.length, stride = strip.column_stride;
  for_each_run(strip, [&](int64_t column, int64_t offset, const int64_t* at) POOLGRAD_INLINED {
    const int64_t last = min(kL, strip.columns - column) - 1;
    const float* from[kL];
    POOLGRAD_UNROLL
    for (int lane = 0; lane < kL; ++lane) from[lane] = weights + offset + min(lane, last) * stride;
    int64_t i = 0;
    for (; i + 4 <= length; i += 4) {
      Floats quads[4];
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j)
        quads[j] = load_quads([&](int quad) POOLGRAD_INLINED { return from[4 * quad + j] + i; });
      transpose_quads(quads);
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j) store(packed + at[i + j] + column, quads[j]);
    }
    for (; i < length; ++i) {
      store(packed + at[i] + column,
            from_lanes<float>([&](int lane) POOLGRAD_INLINED { return from[lane][i]; }));
    }
  });
}

void unpack_strip(const Strip& strip, const float* packed, float* weights) {
  const int64_t length = strip.length, stride = strip.column_stride;
  for_each_run(strip, [&](int64_t column, int64_t offset, const int64_t* at) POOLGRAD_INLINED {
    const int64_t lanes = min(kL, strip.columns - column);
    float* const to = weights + offset;
    int64_t i = 0;
    for (; lanes == kL && i + 4 <= length; i += 4) {
      Floats quads[4];
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j) quads[j] = load(packed + at[i + j] + column);
      transpose_quads(quads);
      POOLGRAD_UNROLL
      for (int j = 0; j < 4; ++j)
        store_quads(quads[j], [&](int quad) POOLGRAD_INLINED { return to + (4 * quad + j) * stride + i; });
    }
    for (; i < length; ++i) {
      for (int64_t lane = 0; lane < lanes; ++lane) to[lane * stride + i] = packed[at[i] + column + lane];
    }
  });
}

}  // namespace poolgrad::convolution::POOLGRAD_ISA
