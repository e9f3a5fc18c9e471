#include "trainer/sessions.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "host/exporting.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace poolgrad::trainer {
namespace {

// Neither is ever freed: a trainer may be closed after the static destructors have run, and a session of the
// host's may hold on to the arena.
std::mutex& sharing() {
  static auto& mutex = *new std::mutex;
  return mutex;
}

Shared& shared_by(const OrtApi& api) {
  static auto& all = *new std::map<const OrtApi*, Shared>;
  return all.try_emplace(&api, api).first->second;
}

const OrtApi& api_of(const OrtApiBase& base) {
  const OrtApi* api = base.GetApi(ORT_API_VERSION);
  if (!api) fail("onnxruntime is version ", base.GetVersionString(), ", which is too old");
  return *api;
}

// onnxruntime reads the variable when its environment starts. A host's own choice stands.
void ask_for_no_telemetry() {
  constexpr char kName[] = "ORT_DISABLE_TELEMETRY";
  if (std::getenv(kName)) return;
#ifdef _WIN32
  _putenv_s(kName, "1");
#else
  setenv(kName, "1", 0);
#endif
}

template <class T, class Create>
Owned<T> made(const OrtApi& api, void(ORT_API_CALL* release)(T*), Create create) {
  T* handle = nullptr;
  check(api, create(&handle));
  return {handle, release};
}

// Reads a tensor of any type and does nothing. A bundle's graphs set the order of their nodes with it.
OrtCustomOp visit_op() {
  OrtCustomOp op{};
  op.version = ORT_API_VERSION;
  op.GetName = [](const OrtCustomOp*) { return "Visit"; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  op.GetStartVersion = [](const OrtCustomOp*) { return 1; };
  op.GetEndVersion = [](const OrtCustomOp*) { return INT_MAX; };
  op.GetInputTypeCount = [](const OrtCustomOp*) -> size_t { return 1; };
  op.GetOutputTypeCount = [](const OrtCustomOp*) -> size_t { return 0; };
  op.GetInputType = [](const OrtCustomOp*, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
  op.GetInputCharacteristic = [](const OrtCustomOp*, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](const OrtCustomOp*, size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*,
                         void** kernel) -> OrtStatus* {
    *kernel = nullptr;
    return nullptr;
  };
  op.KernelComputeV2 = [](void*, OrtKernelContext*) -> OrtStatus* { return nullptr; };
  op.KernelDestroy = [](void*) {};
  return op;
}

}  // namespace

Shared::Shared(const OrtApi& api) : arena(api) {
  static const OrtCustomOp visit = visit_op();
  check(api, api.CreateCustomOpDomain("onnx_poolgrad.trainer", &domain));
  check(api, api.CustomOpDomain_Add(domain, &visit));
}

Environment::Environment(const OrtApiBase& runtime)
    : base(runtime), api(api_of(runtime)), env(nullptr, nullptr) {
  const std::lock_guard<std::mutex> lock(sharing());
  ask_for_no_telemetry();
  env = made(api, api.ReleaseEnv,
             [&](OrtEnv** out) { return api.CreateEnv(ORT_LOGGING_LEVEL_WARNING, "onnx_poolgrad", out); });
  check(api, api.DisableTelemetryEvents(env.get()));
  shared = &shared_by(api);
  // If this fails, the sessions take the host's allocator.
  if (shared->users == 0)
    shared->is_registered = !failure(api, api.RegisterAllocator(env.get(), &shared->arena));
  ++shared->users;
}

Environment::~Environment() {
  const std::lock_guard<std::mutex> lock(sharing());
  if (--shared->users == 0 && shared->is_registered) {
    if (OrtStatus* status = api.UnregisterAllocator(env.get(), shared->arena.memory()))
      api.ReleaseStatus(status);
  }
  env.reset();
  shared->arena.shrink();
}

Sessions::Sessions(const Environment& environment, Bundle& bundle, Path folder, int threads)
    : environment_(environment),
      api_(environment.api),
      bundle_(bundle),
      folder_(std::move(folder)),
      threads_(threads) {}

void Sessions::open(const Graph& graph) {
  if (sessions_.count(&graph)) return;
  bundle_.verify(folder_, graph.file);  // It may have been replaced since the bundle was opened.
  const auto owner = made(api_, api_.ReleaseSessionOptions, api_.CreateSessionOptions);
  OrtSessionOptions* options = owner.get();
  const auto configure = [&](const char* key, const char* value) {
    check(api_, api_.AddSessionConfigEntry(options, key, value));
  };
  // These are the settings of onnx_poolgrad/runtime/runners.py, as far as the C API has them.
  // The graphs themselves make up for the other two.
  const bool is_small = graph.file == "decide.onnx" || graph.file == "weigh.onnx";
  const int threads = is_small ? 1 : threads_;
  check(api_, api_.SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
  check(api_, api_.SetIntraOpNumThreads(options, threads));
  check(api_, api_.DisableMemPattern(options));
  if (threads > 0) configure("onnx_poolgrad.threads", text(threads).c_str());
  configure("session.force_spinning_stop", "1");
  configure("session.use_env_allocators", "1");
  configure("optimization.disable_specified_optimizers", "FuseFp16InitializerToFp32NodeTransformer");
  check(api_, RegisterCustomOps(options, &environment_.base));
  check(api_, api_.AddCustomOpDomain(options, environment_.shared->domain));

  const Path path = folder_ / graph.file;
  OrtSession* session = nullptr;
  if (const auto fault =
          failure(api_, api_.CreateSession(environment_.env.get(), path.c_str(), options, &session))) {
    fail("onnxruntime ", environment_.base.GetVersionString(), " cannot load ", shown(path), ": ", *fault);
  }
  sessions_.emplace(&graph, Owned<OrtSession>(session, api_.ReleaseSession));
#ifdef __GLIBC__
  malloc_trim(0);  // glibc would keep what loading took, and the arena cannot use that.
#endif
}

OrtValue* Sessions::value_of(Tensor& tensor) const {
  if (!tensor.data) fail("the bundle's graphs do not fit its manifest");
  if (!tensor.value) {
    tensor.value = made(api_, api_.ReleaseValue, [&](OrtValue** out) {
      return api_.CreateTensorWithDataAsOrtValue(environment_.shared->arena.memory(), tensor.data,
                                                 tensor.bytes, tensor.dims.data(), tensor.dims.size(),
                                                 static_cast<ONNXTensorElementDataType>(tensor.type), out);
    });
  }
  return tensor.value.get();
}

void Sessions::describe(Tensor& result) const {
  const auto info = made(api_, api_.ReleaseTensorTypeAndShapeInfo, [&](OrtTensorTypeAndShapeInfo** out) {
    return api_.GetTensorTypeAndShape(result.value.get(), out);
  });
  std::underlying_type_t<ONNXTensorElementDataType> type = 0;  // Our enum lists only some of the types.
  size_t rank = 0;
  void* data = nullptr;
  check(api_, api_.GetTensorElementType(info.get(), reinterpret_cast<ONNXTensorElementDataType*>(&type)));
  check(api_, api_.GetDimensionsCount(info.get(), &rank));
  result.dims.resize(rank);
  check(api_, api_.GetDimensions(info.get(), result.dims.data(), rank));
  check(api_, api_.GetTensorMutableData(result.value.get(), &data));
  result.type = static_cast<int>(type);
  result.bytes = bytes_of(result.type, result.dims);
  static char nothing;
  result.data = data ? static_cast<char*>(data) : &nothing;
}

void Sessions::run(const Graph& graph) {
  open(graph);
  for (const Graph::Output& output : graph.outputs) {
    if (!output.is_in_place) *output.tensor = {};
  }
  std::vector<const char*> names;
  std::vector<OrtValue*> values;
  for (const Named& input : graph.inputs) {
    names.push_back(input.name.c_str());
    values.push_back(value_of(*input.tensor));
  }
  for (const Graph::Output& output : graph.outputs) {
    names.push_back(output.name.c_str());
    values.push_back(output.is_in_place ? value_of(*output.tensor) : nullptr);
  }
  const size_t given = graph.inputs.size(), wanted = graph.outputs.size();
  const auto fault = failure(api_, api_.Run(sessions_.at(&graph).get(), nullptr, names.data(), values.data(),
                                            given, names.data() + given, wanted, values.data() + given));
  if (fault) {
    std::string shapes;
    for (const Input& input : bundle_.inputs) {
      if (input.tensor->data) shapes += " " + quoted_name(input.name) + " " + text(input.tensor->dims);
    }
    fail("the graph cannot run on", shapes, ": ", *fault);
  }
  for (size_t i = 0; i < wanted; ++i) {
    if (!graph.outputs[i].is_in_place)
      graph.outputs[i].tensor->value = {values[given + i], api_.ReleaseValue};
  }
  for (const Graph::Output& output : graph.outputs) {
    if (!output.is_in_place) describe(*output.tensor);
  }
}

void Sessions::drop_results() noexcept {
  for (Tensor* result : bundle_.results) {
    result->value.reset();
    result->data = nullptr;
  }
}

}  // namespace poolgrad::trainer
