#include "host/node.h"

#include <atomic>
#include <chrono>

#include "core/lookup.h"
#include "host/own_shapes.h"

namespace poolgrad {
namespace {

class OrtExecutor : public Executor {
 public:
  OrtExecutor(const OrtApi& api, const OrtKernelContext* context) : api_(api), context_(context) {}

  void parallel_for(size_t count, void (*task)(void*, size_t), void* state) const override {
    constexpr size_t kUnbatched = 0;
    check(api_, api_.KernelContext_ParallelFor(context_, task, count, kUnbatched, state));
  }

 private:
  const OrtApi& api_;
  const OrtKernelContext* const context_;
};

void* data_of(const OrtApi& api, const OrtValue* value) {
  void* data = nullptr;
  check(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return data;
}

Shape shape_of(const OrtApi& api, const OrtTensorTypeAndShapeInfo* info) {
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  Shape shape(rank);
  check(api, api.GetDimensions(info, shape.data(), rank));
  return shape;
}

// The API cannot leave a size blank, so an unknown one needs a name. onnxruntime takes sizes of one name to
// be equal and shares their buffers, so the name must be new, even to a model that another process optimised.
std::string fresh_symbol() {
  static const int64_t process = std::chrono::system_clock::now().time_since_epoch().count();
  static std::atomic<int64_t> next{0};
  return "poolgrad_" + text(process) + "_" + text(next++);
}

InferredShape inferred_shape_of(const OrtApi& api, const OrtTensorTypeAndShapeInfo* info) {
  const Shape sizes = shape_of(api, info);
  std::vector<const char*> names(sizes.size());
  check(api, api.GetSymbolicDimensions(info, names.data(), names.size()));
  InferredShape shape;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const bool is_named = names[axis] && *names[axis];
    shape.push_back({max(sizes[axis], kUnknown), sizes[axis] >= 0 ? ""
                                                 : is_named       ? names[axis]
                                                                  : fresh_symbol()});
  }
  return shape;
}

// Negative if the node lacks the attribute.
int64_t last_reads_of(const OrtApi& api, const OrtShapeInferContext* context) {
  const OrtOpAttr* attribute = nullptr;
  int64_t bits = -1;
  size_t bytes = 0;
  if (!failure(api, api.ShapeInferContext_GetAttribute(context, kLastReads, &attribute)) && attribute) {
    check(api, api.ReadOpAttr(attribute, ORT_OP_ATTR_INT, &bits, sizeof bits, &bytes));
  }
  return bits;
}

}  // namespace

std::string describe_node(const OrtApi& api, const OrtKernelInfo* info, const Operator& op) {
  size_t size = 0;
  check(api, api.KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  check(api, api.KernelInfo_GetNodeName(info, name.data(), &size));
  name.resize(size - 1);
  return op.name + (name.empty() ? "" : " '" + printable(name) + "'");
}

void infer_shapes(const OrtApi& api, OrtShapeInferContext* context, const Operator& first) {
  Shapes shapes;
  size_t count = 0;
  check(api, api.ShapeInferContext_GetInputCount(context, &count));
  std::vector<ElementType> types(count);
  std::vector<std::string> symbols;  // of the sizes kUnknown - 1, kUnknown - 2, ...
  std::vector<InferredShape> given;
  for (size_t i = 0; i < types.size(); ++i) {
    OrtTensorTypeAndShapeInfo* info = nullptr;  // owned by the context
    check(api, api.ShapeInferContext_GetInputTypeShape(context, i, &info));
    ONNXTensorElementDataType type{};
    check(api, api.GetTensorElementType(info, &type));
    types[i] = static_cast<ElementType>(type);
    Shape& shape = shapes.emplace_back();
    for (const auto& [number, symbol] : untagged(given.emplace_back(inferred_shape_of(api, info)))) {
      if (number < 0) symbols.push_back(symbol);
      shape.push_back(number < 0 ? kUnknown - static_cast<int64_t>(symbols.size()) : number);
    }
  }
  const int64_t last_reads = last_reads_of(api, context);

  const auto [op, node_type] = definition_for(first.name, types);
  const Inputs inputs{node_type, shapes, Shapes(shapes.size())};
  Shapes outputs = op.instantiate(read_attributes(api, context, op)).output_shapes(inputs);
  if (op.repeats.outputs > 0) return;  // The context does not tell whether the node has so many.
  for (size_t i = 0; i < outputs.size(); ++i) {
    Shape& shape = outputs[i];
    if (shape.empty()) continue;  // it may be the copy of a shape of unknown rank
    InferredShape found;
    for (const int64_t size : shape) {
      found.push_back({max(size, kUnknown), size >= 0          ? ""
                                            : size == kUnknown ? fresh_symbol()
                                                               : symbols.at(kUnknown - 1 - size)});
    }
    if (last_reads >= 0) found = own_shape(op, given, last_reads, i, found, fresh_symbol());
    std::vector<const char*> names(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = found[axis].number;
      names[axis] = found[axis].symbol.c_str();
    }
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api, api.CreateTensorTypeAndShapeInfo(&info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
    check(api, api.SetDimensions(info, shape.data(), shape.size()));
    check(api, api.SetSymbolicDimensions(info, names.data(), names.size()));
    check(api, api.SetTensorElementType(info, type_of(op.outputs[i], inputs.type)));
    check(api, api.ShapeInferContext_SetOutputTypeShape(context, i, info));
  }
}

void Node::run(OrtKernelContext* context) {
  size_t count = 0, outputs = 0;
  check(api, api.KernelContext_GetInputCount(context, &count));
  check(api, api.KernelContext_GetOutputCount(context, &outputs));
  check_input_count(op, count);
  if (op.repeats.outputs > 0) {
    const size_t expected =
        op.outputs.size() + (count - op.inputs.size()) / op.repeats.inputs * op.repeats.outputs;
    if (outputs != expected)
      fail("the node has ", int64_t(outputs), " outputs, expected ", int64_t(expected));
  }
  Inputs inputs{type, Shapes(count), Shapes(count)};
  std::vector<const void*> data(count);
  for (size_t i = 0; i < count; ++i) {
    const char* name = op.input(i).name;
    const OrtValue* value = nullptr;
    check(api, api.KernelContext_GetInput(context, i, &value));
    if (!value) fail("input ", name, " is missing");
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(api, api.GetTensorTypeAndShape(value, &info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
    const Shape& shape = inputs.shapes[i] = shape_of(api, info);
    data[i] = data_of(api, value);
    if (!op.input(i).holds_sizes) continue;
    if (shape.size() != 1) fail(name, " has rank ", rank_of(shape), ", expected a 1-D tensor");
    const auto* sizes = static_cast<const int64_t*>(data[i]);
    inputs.sizes[i].assign(sizes, sizes + shape[0]);
  }
  const auto make_output = [&](size_t i, const Shape& shape) {
    OrtValue* value = nullptr;
    check(api, api.KernelContext_GetOutput(context, i, shape.data(), shape.size(), &value));
    if (!value) fail("output ", op.output(i).name, " is missing");
    return data_of(api, value);
  };
  runner.run(inputs, data.data(), make_output, OrtExecutor(api, context));
}

}  // namespace poolgrad
