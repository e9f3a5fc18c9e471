// The function by which onnxruntime loads the library, and the op descriptions that it gets.
#include <charconv>
#include <climits>
#include <list>
#include <mutex>
#include <thread>

#include "host/exporting.h"
#include "host/in_place.h"
#include "host/node.h"

namespace poolgrad {
namespace {

constexpr char kDomain[] = "onnx_poolgrad";
constexpr char kRegisteredKey[] = "onnx_poolgrad.registered";
constexpr char kThreadsKey[] = "onnx_poolgrad.threads";

// onnxruntime lets only the last port repeat, so that one stands for all the repeats.
OrtCustomOpInputOutputCharacteristic characteristic(const std::vector<Port>& ports, size_t repeated,
                                                    size_t index) {
  return repeated > 0 && index + 1 == ports.size() ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
}

// One op for one element type. onnxruntime merges those of one name into a schema, and infers types from it.
class CustomOp : public OrtCustomOp {
 public:
  CustomOp(const OrtApi& api, const Operator& defined, ElementType type, uint32_t op_version, int64_t threads)
      : OrtCustomOp{}, api_(api), op_(defined), type_(type), threads_(threads) {
    version = op_version;
    offer_in_place(*this, defined);
    GetName = [](const OrtCustomOp* op) { return self(op).op_.name; };
    GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
    GetStartVersion = [](const OrtCustomOp*) { return 1; };
    GetEndVersion = [](const OrtCustomOp*) { return INT_MAX; };

    GetInputTypeCount = [](const OrtCustomOp* op) { return self(op).op_.inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* op) { return self(op).op_.outputs.size(); };
    GetInputType = [](const OrtCustomOp* op, size_t i) {
      return type_of(self(op).op_.inputs[i], self(op).type_);
    };
    GetOutputType = [](const OrtCustomOp* op, size_t i) {
      return type_of(self(op).op_.outputs[i], self(op).type_);
    };
    GetInputCharacteristic = [](const OrtCustomOp* op, size_t i) {
      return characteristic(self(op).op_.inputs, self(op).op_.repeats.inputs, i);
    };
    GetOutputCharacteristic = [](const OrtCustomOp* op, size_t i) {
      return characteristic(self(op).op_.outputs, self(op).op_.repeats.outputs, i);
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const OrtCustomOp*) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 1; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };

    InferOutputShapeFn = [](const OrtCustomOp* op, OrtShapeInferContext* context) {
      return self(op).infer(context);
    };
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return self(op).create(info, node);
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      Node& node = *static_cast<Node*>(kernel);
      return guarded(node.api, node.description.c_str(), [&] { node.run(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }

 private:
  static const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

  OrtStatus* create(const OrtKernelInfo* info, void** node) const noexcept {
    std::string where;
    if (auto* status = guarded(api_, kDomain, [&] { where = describe_node(api_, info, op_); })) return status;
    return guarded(api_, where.c_str(), [&] {
      // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): `guarded` catches it
      *node = new Node{api_, op_, type_, where, {op_, read_attributes(api_, info, op_), threads_}};
    });
  }

  // Some versions of onnxruntime drop this status. So a fault only leaves the shapes unknown here, and the
  // node reports it when it is created or run.
  OrtStatus* infer(OrtShapeInferContext* context) const noexcept {
    OrtStatus* status = guarded(api_, kDomain, [&] { infer_shapes(api_, context, op_); });
    if (status) api_.ReleaseStatus(status);
    return nullptr;
  }

  const OrtApi& api_;
  const Operator& op_;
  const ElementType type_;
  const int64_t threads_;
};

struct Domain {
  const OrtApi* api;
  int64_t threads;
  OrtCustomOpDomain* handle;
  std::list<CustomOp> ops;
};

// One for each copy of onnxruntime in the process, and each thread count. Options and sessions point into it
// without saying when they stop, and may outlive static destructors, so it is never freed.
OrtCustomOpDomain* domain_for(const OrtApi& api, uint32_t op_version, int64_t threads) {
  static auto& mutex = *new std::mutex;
  static auto& domains = *new std::list<Domain>;
  const std::lock_guard<std::mutex> lock(mutex);
  for (const Domain& domain : domains) {
    if (domain.api == &api && domain.threads == threads) return domain.handle;
  }
  if (operators().empty()) fail("the linker left the operators out; link the whole static library");
  Domain domain{&api, threads, nullptr, {}};
  check(api, api.CreateCustomOpDomain(kDomain, &domain.handle));
  for (const Operator& op : operators()) {
    for (const ElementType type : op.types) {
      const CustomOp& added = domain.ops.emplace_back(api, op, type, op_version, threads);
      check(api, api.CustomOpDomain_Add(domain.handle, &added));
    }
  }
  return domains.emplace_back(std::move(domain)).handle;
}

// onnxruntime does not tell the size of its pool. Unless the host does, it is taken to fill the machine.
int64_t threads_of(const OrtApi& api, const OrtSessionOptions* options) {
  int is_told = 0;
  check(api, api.HasSessionConfigEntry(options, kThreadsKey, &is_told));
  if (!is_told) return max(1, std::thread::hardware_concurrency());
  size_t size = 0;
  check(api, api.GetSessionConfigEntry(options, kThreadsKey, nullptr, &size));
  std::string value(size, '\0');
  check(api, api.GetSessionConfigEntry(options, kThreadsKey, value.data(), &size));
  value.resize(size - 1);
  int threads = 0;
  const char* const end = value.data() + value.size();
  if (std::from_chars(value.data(), end, threads).ptr != end || threads < 1) {
    fail(kThreadsKey, " is '", printable(value), "', expected a positive whole number");
  }
  return threads;
}

void register_ops(const OrtApi& api, OrtSessionOptions* options, uint32_t op_version) {
  // onnxruntime refuses to make a session from options that hold one domain twice.
  int registered = 0;
  check(api, api.HasSessionConfigEntry(options, kRegisteredKey, &registered));
  if (registered) return;
  check(api, api.AddCustomOpDomain(options, domain_for(api, op_version, threads_of(api, options))));
  check(api, api.AddSessionConfigEntry(options, kRegisteredKey, "1"));
}

}  // namespace
}  // namespace poolgrad

OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) noexcept {
  using namespace poolgrad;
  if (const OrtApi* api = base->GetApi(ORT_API_VERSION)) {
    const uint32_t op_version = base->GetApi(kInPlaceVersion) ? kInPlaceVersion : ORT_API_VERSION;
    return guarded(*api, kDomain, [&] { register_ops(*api, options, op_version); });
  }
  return guarded(*base->GetApi(1), kDomain, [&] {
    fail("onnxruntime is version ", base->GetVersionString(), ", expected 1.17 or later");
  });
}
