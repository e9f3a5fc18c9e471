// How the operands of a matrix product lie in memory. Portable code may include this. Offsets count elements.
//
// The product is written once, in simd/tile.h, for any element types: it widens A and B as it loads them,
// sums in float32, and rounds once as it stores C. Two loops run that tile over a whole matrix:
//
//   simd/indirect.h  rows at listed offsets, any number of columns, prefetching: for operands in main memory
//   simd/strided.h   evenly spaced rows, one panel, no set-up: for small operands that are in the cache
//
// simd/packing.h copies operands into panels, and widens them on the way. All of simd/ is templates, so the
// library holds only the types that some kernel uses.
#pragma once

#include <type_traits>

#include "core/basics.h"

namespace poolgrad::gemm {

template <class E>
struct List {
  POOLGRAD_INLINED const E* begin() const { return data; }
  POOLGRAD_INLINED const E* end() const { return data + count; }

  const E* data;
  int64_t count;
};

// Rows that may lie anywhere: row i begins at data + at[i].
template <class E>
struct Rows {
  E* data;
  const int64_t* at;
};

// Rows that lie `pitch` apart.
template <class E>
struct View {
  using Const = View<const E>;

  POOLGRAD_INLINED E* operator[](int64_t row) const { return data + row * pitch; }
  POOLGRAD_INLINED View from(int64_t row, int64_t column) const { return {(*this)[row] + column, pitch}; }
  // NOLINTNEXTLINE(misc-explicit-constructor): as a pointer converts to a constant one
  POOLGRAD_INLINED operator Const() const { return {data, pitch}; }

  E* data;
  int64_t pitch;
};

// A parameter of this type takes either kind of View. E is not deduced from it.
template <class E>
using ConstView = typename View<E>::Const;

// A is read one element at a time, so it may have a stride along both axes.
template <class E>
struct Strided {
  const E* data;
  int64_t row_step, depth_step;
};

template <class E>
POOLGRAD_INLINE Strided<std::remove_const_t<E>> row_major(View<E> rows) {
  return {rows.data, rows.pitch, 1};
}

template <class E>
POOLGRAD_INLINE Strided<std::remove_const_t<E>> transposed(View<E> rows) {
  return {rows.data, 1, rows.pitch};
}

// A stretch of a product's inner dimension: its offset in a row of A, and its first row of B.
struct Segment {
  int64_t a, b, depth;
};

// The columns that one register tile spans, and their offsets in A, B and C. Only groups move A.
struct Panel {
  int64_t a, b, c, columns;
  int64_t turn, turns;  // at prefetching, among the panels that read the same part of A
};

// Memory that the caller will read next, and that the product should prefetch.
struct Upcoming {
  const void* data;
  int64_t bytes;
};

constexpr int64_t kMostTileRows = 8;

// C = A B + addend, by lists of offsets. B is read in whole vectors, and its rows are `widest` vectors apart.
// The addend may be C; without data it is zero, and without offsets one row for all.
template <class A = float, class B = float, class C = float>
struct Product {
  int64_t rows;
  Rows<const A> a;
  const B* b;
  Rows<C> c;
  Rows<const C> addend;
  List<Segment> segments;
  List<Panel> panels;
  int64_t widest;  // vectors in a panel; some may have one fewer

  // Without offsets A is transposed, and read in whole tiles. Then there is one segment, along which A and B
  // move by these steps, and `upcoming` is prefetched.
  int64_t a_step = 0, b_step = 0;
  Upcoming upcoming[2] = {};
};

// Part of a row for copy_rows: `count` elements, and their offsets in the source and in the copy.
struct Piece {
  int64_t from, to, count;
};

// A strip of weights that lie in `runs` runs of `length` for each column. Packed, the columns of an element
// are side by side, at the offset that `packed_at` lists for it.
struct Strip {
  int64_t columns, column_stride;
  int64_t runs, run_stride, length;
  const int64_t* packed_at;
};

}  // namespace poolgrad::gemm
