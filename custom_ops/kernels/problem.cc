#include "kernels/problem.h"

namespace poolgrad {
namespace {

// The taps of a window that land on cells low <= cell < high.
Range taps_within(const Axis& axis, int64_t window, int64_t low, int64_t high) {
  const int64_t start = window * axis.stride - axis.pad_begin;
  const auto taps_before = [&](int64_t cell) -> int64_t {
    if (cell <= start) return 0;
    if (cell > start + (axis.kernel - 1) * axis.dilation) return axis.kernel;
    return (cell - start + axis.dilation - 1) / axis.dilation;
  };
  return {taps_before(low), taps_before(high)};
}

}  // namespace

const char* op_name(Op op) {
  switch (op) {
    case Op::AveragePoolGrad: return "AveragePoolGrad";
    case Op::MaxPoolGrad: return "MaxPoolGrad";
    case Op::MaxPoolGradFromIndices: return "MaxPoolGradFromIndices";
    case Op::MaxPoolWithPositions: return "MaxPoolWithPositions";
    case Op::MaxPoolGradFromPositions: return "MaxPoolGradFromPositions";
    case Op::AdaptiveAveragePool: return "AdaptiveAveragePool";
    case Op::AdaptiveAveragePoolGrad: return "AdaptiveAveragePoolGrad";
    case Op::AdaptiveMaxPool: return "AdaptiveMaxPool";
  }
  return "";
}

size_t element_size(ElementType type) {
  return type == ElementType::Float64 ? 8 : type == ElementType::Float32 ? 4 : 2;
}

Range real_taps(const Axis& axis, int64_t window) { return taps_within(axis, window, 0, axis.size); }

int64_t tap_count(const Axis& axis, int64_t window, bool include_pad) {
  const Range taps = include_pad ? taps_within(axis, window, -axis.pad_begin, axis.size + axis.pad_end)
                                 : real_taps(axis, window);
  return taps.end - taps.begin;
}

Range adaptive_cells(const Axis& axis, int64_t window) {
  return {window * axis.size / axis.output, ((window + 1) * axis.size + axis.output - 1) / axis.output};
}

}  // namespace poolgrad
