// The inner loops, which simd/ builds for each instruction set. The kernels that arrange them are portable,
// and compiled once. All offsets are in floats.
#pragma once

#include "families/convolution/problem.h"

namespace poolgrad::convolution {

constexpr int64_t kLineFloats = 16;  // in a cache line

template <class E>
struct List {
  POOLGRAD_INLINED const E* begin() const { return data; }
  POOLGRAD_INLINED const E* end() const { return data + count; }

  const E* data;
  int64_t count;
};

// A stretch of a product's inner dimension: its offset in a row of A, and its first row of B.
struct Segment {
  int64_t a, b, depth;
};

// The columns that one register tile spans, and their offsets in A, B and C. Only groups move A.
struct Panel {
  int64_t a, b, c, columns;
  int64_t turn, turns;  // among the panels that read the same part of A
};

// Rows that may lie anywhere: row i begins at data + at[i].
template <class E>
struct Rows {
  E* data;
  const int64_t* at;
};

// Memory that the caller will read next.
struct Wanted {
  const float* after;
  int64_t count;
};

constexpr int64_t kMostTileRows = 8;

// C = A B + addend. B is read in whole vectors, and its rows are `widest` vectors apart. The addend may be C;
// without data it is zero, and without offsets one row for all.
struct Product {
  int64_t rows;
  Rows<const float> a;
  const float* b;
  Rows<float> c;
  Rows<const float> addend;
  List<Segment> segments;
  List<Panel> panels;
  int64_t widest;  // vectors in a panel; some may have one fewer

  // Without offsets A is transposed, and read in whole tiles. Then there is one segment, along which A and B
  // move by these steps, and the product prefetches what is wanted.
  int64_t a_step = 0, b_step = 0;
  Wanted wanted[2] = {};
};

// Copies `count` floats from `from` in row i to `to + i * pitch`, and fills up the last vector there.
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

// Rows of a depthwise convolution that have the same taps. A tap's `b` is its number. It has `width`
// rows of packed weights, of which row r carries each channel c of the source to channel c ^ r of the result.
struct Stencil {
  int64_t rows, channels;
  int64_t width;  // of a group: 1, 4 or 8, and at most a vector
  Rows<const float> source;
  List<Segment> taps;
  List<int64_t> fresh;  // the offsets of the taps that are the first to read their cell
  int64_t weight_step;
  int64_t ahead;  // how many rows early to prefetch
};

// One axis of a Winograd transform, on cells of `count` floats. Line i reads the cells listed from
// from.at[i * inputs] on, and writes its output j to the cell to.at[j * lines + i], so the axes rotate.
struct Lines {
  int64_t lines, count;
  Rows<const float> from;
  Rows<float> to;
  Rows<const float> addend;  // for results only
  int64_t ahead;             // from a tensor's cells to those to prefetch, if not 0
};

constexpr int64_t kOutside = -1;       // a cell that reads as zero, and is not written
constexpr int64_t kMostInLines = 256;  // the largest count

using TransformAxis = void (*)(const Lines& lines);

// Winograd's F(outputs, taps) along one axis, by way of outputs + taps - 1 points.
struct Filter {
  int64_t outputs, taps;
  double error_growth;  // against a plain sum
  TransformAxis from_source, from_weights, to_result, from_result, to_weights;
};

struct Routines {
  int64_t lanes;
  int64_t (*widest_for)(int64_t vectors);  // the best panel for so many columns
  int64_t (*tile_rows)(int64_t widest);
  void (*multiply)(const Product& product);

  void (*copy_rows)(Rows<const float> from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces);
  void (*pack)(const Strip& strip, const float* weights, float* packed);
  void (*unpack)(const Strip& strip, const float* packed, float* weights);

  int64_t stencil_rows;
  void (*apply_stencil)(const Stencil& stencil, const float* weights, Rows<float> result,
                        Rows<const float> addend);
  void (*correlate)(const Stencil& stencil, Rows<const float> dy, float* sums);

  const Filter* filters;  // up to one of no taps
};

// Each returns null to decline.
using Planner = Plan*(const Problem& problem, const Tuning& tuning, const Routines& routines);
Planner plan_depthwise, plan_direct, plan_direct_weight_grad, plan_winograd, plan_winograd_weight_grad;

}  // namespace poolgrad::convolution
