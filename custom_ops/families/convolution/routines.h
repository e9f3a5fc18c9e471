// The inner loops, which simd/ and gemm/simd/ build for each instruction set. The kernels that arrange them
// are portable, and compiled once. All offsets count elements.
#pragma once

#include "families/convolution/problem.h"
#include "gemm/int16.h"

namespace poolgrad::convolution {

using gemm::List, gemm::Panel, gemm::Piece, gemm::Rows, gemm::Segment, gemm::Strip;
using Product = gemm::Product<>;

constexpr int64_t kLineFloats = kInLine<float>;

// Rows in float32 or bfloat16.
struct AnyRows {
  POOLGRAD_INLINED AnyRows from(int64_t offset, const int64_t* rows_at) const {
    return {static_cast<const char*>(data) + offset * element_size(type), rows_at, type};
  }

  const void* data;
  const int64_t* at = nullptr;
  ElementType type = ElementType::Float32;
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
  int64_t (*widest_for)(int64_t vectors);
  int64_t (*tile_rows)(int64_t widest);
  void (*multiply)(const Product& product);

  void (*copy_rows)(const AnyRows& from, int64_t rows, float* to, int64_t pitch, List<Piece> pieces);
  void (*pack)(const Strip& strip, const float* weights, float* packed);
  void (*unpack)(const Strip& strip, const float* packed, float* weights);
  // `columns` begins at a whole vector, and `to` has room for whole vectors.
  void (*dequantise)(const Levels& format, const Call& call, Range rows, Range columns, gemm::View<float> to);
  // One run of those weights as int16 panels. It may decline, but not on account of the lines.
  bool (*round_levels)(const Problem& problem, const Call& call, Range lines, Range depths,
                       const gemm::Quantised& to);

  int64_t stencil_rows;
  void (*apply_stencil)(const Stencil& stencil, const float* weights, Rows<float> result,
                        Rows<const float> addend);
  void (*correlate)(const Stencil& stencil, Rows<const float> dy, float* sums);

  const Filter* filters;  // up to one of no taps

  const gemm::Int16Routines& int16;
};

// Each returns null to decline.
using Planner = Plan*(const Problem& problem, const Tuning& tuning, const Routines& routines);
Planner plan_depthwise, plan_direct, plan_direct_weight_grad, plan_int16, plan_winograd,
    plan_winograd_weight_grad;

}  // namespace poolgrad::convolution
