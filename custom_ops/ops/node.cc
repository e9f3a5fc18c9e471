#include "ops/node.h"

#include <algorithm>
#include <utility>

#include "ops/attributes.h"
#include "ops/ort.h"

#ifndef _WIN32
#include <unistd.h>
#endif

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

// The rank may be any; only the first kMaxRank sizes are filled in.
Shape unchecked_shape(const OrtApi& api, const OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api, api.GetTensorTypeAndShape(value, &info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  check(api, api.GetDimensionsCount(info, &rank));
  Shape shape;
  shape.rank = static_cast<int>(rank);
  check(api, api.GetDimensions(info, shape.dims, std::min<size_t>(rank, kMaxRank)));
  return shape;
}

Shape shape_of(const OrtApi& api, const OrtValue* value, const char* name) {
  const Shape shape = unchecked_shape(api, value);
  check_rank(name, shape.rank);
  return shape;
}

Shape shape_held_by(const OrtApi& api, const OrtValue* x_shape) {
  const Shape own = unchecked_shape(api, x_shape);
  if (own.rank != 1) fail("x_shape has rank ", own.rank, ", expected a 1-D tensor");
  if (own.dims[0] < kMinRank || own.dims[0] > kMaxRank) {
    fail("x_shape has ", own.dims[0], " values, expected 3 to 5: batch, channels and 1 to 3 spatial axes");
  }
  Shape shape;
  shape.rank = static_cast<int>(own.dims[0]);
  std::copy_n(static_cast<const int64_t*>(data_of(api, x_shape)), shape.rank, shape.dims);
  return shape;
}

// A system that overcommits may grant an allocation that it cannot back, and kill the process once the
// kernel writes to it. Windows does not, so there the allocation itself fails.
void check_fits_in_memory(const Shape& shape, int64_t bytes) {
#ifdef _WIN32
  static const int64_t memory = 0;
#else
  static const int64_t memory = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
#endif
  if (memory > 0 && bytes > memory) {
    fail("the result of shape ", shape, " needs ", bytes, " bytes, expected at most the machine's memory of ",
         memory);
  }
}

}  // namespace

std::string describe_node(const OrtApi& api, const OrtKernelInfo* info, Op op) {
  size_t size = 0;
  check(api, api.KernelInfo_GetNodeName(info, nullptr, &size));
  std::string name(size, '\0');
  check(api, api.KernelInfo_GetNodeName(info, name.data(), &size));
  name.resize(size - 1);
  return op_name(op) + (name.empty() ? "" : " '" + printable(name) + "'");
}

Node::Node(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature, ElementType type,
           std::string description)
    : api_(api),
      signature_(signature),
      type_(type),
      description_(std::move(description)),
      geometry_(signature.op, read_attributes(api, info, signature.op)),
      runner_(fast::chosen_isa()) {}

OrtStatus* Node::compute(OrtKernelContext* context) noexcept {
  return guarded(api_, description_.c_str(), [&] {
    Tensors tensors{};
    const Problem problem = read_inputs(context, tensors);
    make_outputs(context, problem, tensors);
    runner_.run(problem, tensors, OrtExecutor(api_, context));
  });
}

Problem Node::read_inputs(const OrtKernelContext* context, Tensors& tensors) const {
  Shape x;
  std::optional<Shape> dy;
  for (size_t i = 0; i < signature_.input_count; ++i) {
    const OrtValue* value = nullptr;
    check(api_, api_.KernelContext_GetInput(context, i, &value));
    if (!value) fail("input ", static_cast<int64_t>(i), " is missing");
    const auto beside_dy = [&](const char* name) {
      const Shape shape = shape_of(api_, value, name);
      if (!(shape == *dy)) fail(name, " has shape ", shape, ", expected dY's ", *dy);
      return data_of(api_, value);
    };
    switch (signature_.inputs[i]) {
      case Role::X:
        x = shape_of(api_, value, "X");
        tensors.x = data_of(api_, value);
        break;
      case Role::DY:
        dy = shape_of(api_, value, "dY");
        tensors.dy = data_of(api_, value);
        break;
      case Role::Positions: tensors.positions = static_cast<const uint8_t*>(beside_dy("Positions")); break;
      case Role::Indices: tensors.indices = static_cast<const int64_t*>(beside_dy("Indices")); break;
      default: x = shape_held_by(api_, value);
    }
  }
  return geometry_.problem(type_, x, dy);
}

void Node::make_outputs(OrtKernelContext* context, const Problem& problem, Tensors& tensors) const {
  const bool gradient = is_gradient(problem.op);
  const Shape shape = gradient ? x_shape_of(problem) : y_shape_of(problem);
  const int64_t elements = problem.batch * problem.channels * (gradient ? problem.x_plane : problem.y_plane);
  const size_t index_size = problem.op == Op::AdaptiveMaxPool ? sizeof(int64_t) : 0;
  check_fits_in_memory(shape, elements * static_cast<int64_t>(element_size(type_) + index_size));

  for (size_t i = 0; i < signature_.output_count; ++i) {
    OrtValue* value = nullptr;
    check(api_,
          api_.KernelContext_GetOutput(context, i, shape.dims, static_cast<size_t>(shape.rank), &value));
    if (!value) fail("output ", static_cast<int64_t>(i), " is missing");
    void* data = data_of(api_, value);
    switch (signature_.outputs[i]) {
      case Role::Y: tensors.y = data; break;
      case Role::Positions: tensors.positions_out = static_cast<uint8_t*>(data); break;
      case Role::Indices: tensors.indices_out = static_cast<int64_t*>(data); break;
      default: tensors.dx = data;
    }
  }
}

}  // namespace poolgrad
