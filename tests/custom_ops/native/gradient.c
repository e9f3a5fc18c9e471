/* Computes a pooling gradient through onnxruntime's C API, and exits 0 only if it is right.
 *
 * usage: gradient LIBONNXRUNTIME LIBONNX_POOLGRAD
 */
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi* api;

static void require(int holds, const char* complaint) {
  if (holds) return;
  fprintf(stderr, "%s\n", complaint);
  exit(1);
}

static void check(OrtStatus* status) {
  if (status) require(0, api->GetErrorMessage(status));
}

/* Just enough of protobuf to write a small model, so that this program needs no file. */
typedef struct {
  unsigned char bytes[512];
  size_t size;
} Message;

static void put_varint(Message* message, size_t value) {
  for (; value >= 128; value >>= 7) message->bytes[message->size++] = (unsigned char)(value | 128);
  message->bytes[message->size++] = (unsigned char)value;
}

static void put_number(Message* message, size_t field, size_t value) {
  put_varint(message, field << 3);
  put_varint(message, value);
}

static void put_bytes(Message* message, size_t field, const void* bytes, size_t size) {
  put_varint(message, field << 3 | 2);
  put_varint(message, size);
  memcpy(message->bytes + message->size, bytes, size);
  message->size += size;
}

static void put_text(Message* message, size_t field, const char* text) {
  put_bytes(message, field, text, strlen(text));
}
static void put_message(Message* message, size_t field, Message part) {
  put_bytes(message, field, part.bytes, part.size);
}

static Message pair_attribute(const char* name, size_t first, size_t second) {
  enum { kName = 1, kInts = 8, kType = 20, kTypeInts = 7 };
  Message attribute = {{0}, 0};
  put_text(&attribute, kName, name);
  put_number(&attribute, kInts, first);
  put_number(&attribute, kInts, second);
  put_number(&attribute, kType, kTypeInts);
  return attribute;
}

static Message tensor_info(const char* name, ONNXTensorElementDataType element) {
  enum { kElemType = 1, kTensorType = 1, kName = 1, kType = 2 };
  Message tensor = {{0}, 0}, type = {{0}, 0}, info = {{0}, 0};
  put_number(&tensor, kElemType, element);
  put_message(&type, kTensorType, tensor);
  put_text(&info, kName, name);
  put_message(&info, kType, type);
  return info;
}

static Message opset(const char* domain, size_t version) {
  enum { kDomain = 1, kVersion = 2 };
  Message import = {{0}, 0};
  put_text(&import, kDomain, domain);
  put_number(&import, kVersion, version);
  return import;
}

/* dX = onnx_poolgrad.AveragePoolGrad<kernel_shape = [2, 2], strides = [1, 2]>(dY, x_shape) */
static Message make_model(void) {
  enum { kNodeInput = 1, kNodeOutput = 2, kOpType = 4, kAttribute = 5, kDomain = 7 };
  enum { kNode = 1, kName = 2, kInput = 11, kOutput = 12 };
  enum { kIrVersion = 1, kGraph = 7, kOpsetImport = 8 };
  Message node = {{0}, 0}, graph = {{0}, 0}, model = {{0}, 0};
  put_text(&node, kNodeInput, "dY");
  put_text(&node, kNodeInput, "x_shape");
  put_text(&node, kNodeOutput, "dX");
  put_text(&node, kOpType, "AveragePoolGrad");
  put_text(&node, kDomain, "onnx_poolgrad");
  put_message(&node, kAttribute, pair_attribute("kernel_shape", 2, 2));
  put_message(&node, kAttribute, pair_attribute("strides", 1, 2));

  put_message(&graph, kNode, node);
  put_text(&graph, kName, "gradient");
  put_message(&graph, kInput, tensor_info("dY", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
  put_message(&graph, kInput, tensor_info("x_shape", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64));
  put_message(&graph, kOutput, tensor_info("dX", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));

  put_number(&model, kIrVersion, 8);
  put_message(&model, kGraph, graph);
  put_message(&model, kOpsetImport, opset("", 18));
  put_message(&model, kOpsetImport, opset("onnx_poolgrad", 1));
  return model;
}

static OrtStatus* run(OrtSession* session, int64_t width, OrtValue** dx) {
  float dy[] = {4, 8, 12, 20};
  int64_t x_shape[] = {1, 1, 3, width};
  const int64_t dy_dims[] = {1, 1, 2, 2}, x_shape_dims[] = {4};
  const char* input_names[] = {"dY", "x_shape"};
  const char* output_name = "dX";
  OrtMemoryInfo* memory;
  OrtValue* inputs[2];
  check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  check(api->CreateTensorWithDataAsOrtValue(memory, dy, sizeof dy, dy_dims, 4,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &inputs[0]));
  check(api->CreateTensorWithDataAsOrtValue(memory, x_shape, sizeof x_shape, x_shape_dims, 1,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &inputs[1]));
  *dx = NULL;
  OrtStatus* status =
      api->Run(session, NULL, input_names, (const OrtValue* const*)inputs, 2, &output_name, 1, dx);
  api->ReleaseValue(inputs[0]);
  api->ReleaseValue(inputs[1]);
  api->ReleaseMemoryInfo(memory);
  return status;
}

int main(int argc, char** argv) {
  require(argc == 3, "usage: gradient LIBONNXRUNTIME LIBONNX_POOLGRAD");
  void* onnxruntime = dlopen(argv[1], RTLD_NOW);
  if (!onnxruntime) require(0, dlerror());
  const OrtApiBase* (*get_api_base)(void);
  *(void**)&get_api_base = dlsym(onnxruntime, "OrtGetApiBase");
  require(get_api_base != NULL, "OrtGetApiBase is missing");
  api = get_api_base()->GetApi(17);

  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  const Message model = make_model();
  check(api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "gradient", &env));
  check(api->CreateSessionOptions(&options));
  check(api->RegisterCustomOpsLibrary_V2(options, argv[2]));
  check(api->CreateSessionFromArray(env, model.bytes, model.size, options, &session));
  api->ReleaseSessionOptions(options);

  OrtValue* dx;
  OrtStatus* refusal = run(session, 6, &dx);
  require(refusal && strstr(api->GetErrorMessage(refusal), "expected [1, 1, 2, 3]"),
          "a misfit dY was not refused");
  api->ReleaseStatus(refusal);

  /* No window reaches the last column. */
  const float expected[3][5] = {{1, 1, 2, 2, 0}, {4, 4, 7, 7, 0}, {3, 3, 5, 5, 0}};
  void* values;
  check(run(session, 5, &dx));
  check(api->GetTensorMutableData(dx, &values));
  require(memcmp(values, expected, sizeof expected) == 0, "the gradient is wrong");
  printf("the gradient is right on onnxruntime %s\n", get_api_base()->GetVersionString());

  api->ReleaseValue(dx);
  api->ReleaseSession(session);
  api->ReleaseEnv(env);
  return 0;
}
