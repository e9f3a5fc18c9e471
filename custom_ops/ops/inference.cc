#include "ops/inference.h"

#include <atomic>
#include <chrono>

#include "ops/attributes.h"
#include "ops/ort.h"

namespace poolgrad {
namespace {

constexpr int64_t kUnknown = -1;

struct Declared {
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  Shape shape;  // an unknown size is negative
  std::string symbols[kMaxRank];
};

// The API cannot leave a size blank, so an unknown one needs a name. onnxruntime takes sizes of one name to
// be equal and shares their buffers, so the name must be new, even to a model that another process optimised.
std::string fresh_symbol() {
  static const int64_t process = std::chrono::system_clock::now().time_since_epoch().count();
  static std::atomic<int64_t> next{0};
  return "poolgrad_" + text(process) + "_" + text(next++);
}

// An input of unknown rank looks like a scalar, and is refused as one.
Declared declared_input(const OrtApi& api, const OrtShapeInferContext* context, size_t index) {
  OrtTensorTypeAndShapeInfo* info = nullptr;  // owned by the context
  check(api, api.ShapeInferContext_GetInputTypeShape(context, index, &info));
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  check_rank("the input", static_cast<int64_t>(rank));

  Declared input;
  input.shape.rank = static_cast<int>(rank);
  const char* symbols[kMaxRank] = {};
  check(api, api.GetTensorElementType(info, &input.type));
  check(api, api.GetDimensions(info, input.shape.dims, rank));
  check(api, api.GetSymbolicDimensions(info, symbols, rank));
  for (size_t i = 0; i < rank; ++i) input.symbols[i] = symbols[i] ? symbols[i] : "";
  return input;
}

void declare_outputs(const OrtApi& api, OrtShapeInferContext* context, const Signature& signature,
                     Declared output) {
  const auto rank = static_cast<size_t>(output.shape.rank);
  const char* symbols[kMaxRank] = {};
  for (size_t i = 0; i < rank; ++i) {
    if (output.shape.dims[i] < 0 && output.symbols[i].empty()) output.symbols[i] = fresh_symbol();
    symbols[i] = output.symbols[i].c_str();
  }
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api, api.CreateTensorTypeAndShapeInfo(&info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  check(api, api.SetDimensions(info, output.shape.dims, rank));
  check(api, api.SetSymbolicDimensions(info, symbols, rank));
  for (size_t i = 0; i < signature.output_count; ++i) {
    check(api, api.SetTensorElementType(info, type_of(signature.outputs[i], output.type)));
    check(api, api.ShapeInferContext_SetOutputTypeShape(context, i, info));
  }
}

}  // namespace

void infer_shapes(const OrtApi& api, OrtShapeInferContext* context, const Signature& signature) {
  const Op op = signature.op;
  if (op == Op::MaxPoolGrad) return declare_outputs(api, context, signature, declared_input(api, context, 1));

  // The batch and the channels carry over from X or dY.
  const Geometry geometry(op, read_attributes(api, context, op));
  Declared output = declared_input(api, context, 0);
  const int spatial_rank = output.shape.rank - 2;
  if (geometry.spatial_rank() != 0 && geometry.spatial_rank() != spatial_rank) return;
  for (int i = 0; i < spatial_rank; ++i) {
    const int position = i + (geometry.channels_last() ? 1 : 2);
    int64_t& size = output.shape.dims[position];
    output.symbols[position].clear();
    if (is_gradient(op)) {
      size = kUnknown;  // it is in x_shape, and the API shows no input's values
    } else if (!has_window(op)) {
      size = geometry.axis(i, 1).output;
    } else if (size >= 0) {
      size = geometry.axis(i, size).output;
    }
  }
  declare_outputs(api, context, signature, output);
}

}  // namespace poolgrad
