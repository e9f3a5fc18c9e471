/* The part of onnxruntime's C ABI that the library and its C test use, as of API version 17,
 * and the fields that version 18 added to an op.
 *
 * No PyPI package ships the real header. The table of functions only ever grows at its end, so a function's
 * slot never moves; the gaps below are the slots that we skip. .ci/checks/abi compares every slot, signature
 * and constant with the real header.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define ORT_API_CALL __stdcall
#define ORTCHAR_T wchar_t
#else
#define ORT_API_CALL
#define ORTCHAR_T char
#endif

#define ORT_API_VERSION 17

typedef struct OrtAllocator OrtAllocator;
typedef struct OrtApi OrtApi;
typedef struct OrtApiBase OrtApiBase;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtEnv OrtEnv;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtSession OrtSession;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtShapeInferContext OrtShapeInferContext;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;

typedef enum ONNXTensorElementDataType {
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8 = 3,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 = 6,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL = 9,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 = 10,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE = 11,
  ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16 = 16
} ONNXTensorElementDataType;

typedef enum OrtErrorCode { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 } OrtErrorCode;
typedef enum OrtLoggingLevel { ORT_LOGGING_LEVEL_WARNING = 2, ORT_LOGGING_LEVEL_FATAL = 4 } OrtLoggingLevel;
typedef enum OrtAllocatorType { OrtDeviceAllocator = 0, OrtArenaAllocator = 1 } OrtAllocatorType;
typedef enum OrtMemType { OrtMemTypeDefault = 0 } OrtMemType;
typedef enum OrtOpAttrType {
  ORT_OP_ATTR_INT = 1,
  ORT_OP_ATTR_INTS = 2,
  ORT_OP_ATTR_FLOAT = 3,
  ORT_OP_ATTR_STRING = 5
} OrtOpAttrType;
typedef enum OrtCustomOpInputOutputCharacteristic {
  INPUT_OUTPUT_REQUIRED = 0,
  INPUT_OUTPUT_VARIADIC = 2
} OrtCustomOpInputOutputCharacteristic;

struct OrtApiBase {
  const OrtApi*(ORT_API_CALL* GetApi)(uint32_t version);
  const char*(ORT_API_CALL* GetVersionString)(void);
};

/* clang-format off */
#define POOLGRAD_SLOT(result, name, ...) result(ORT_API_CALL* name)(__VA_ARGS__)
#define POOLGRAD_CALL(name, ...) POOLGRAD_SLOT(OrtStatus*, name, __VA_ARGS__)
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration
#define POOLGRAD_SKIP(first, last) void* skipped_##first[(last) - (first) + 1]

struct OrtAllocator {
  uint32_t version;
  POOLGRAD_SLOT(void*, Alloc, OrtAllocator* allocator, size_t bytes);
  POOLGRAD_SLOT(void, Free, OrtAllocator* allocator, void* start);
  POOLGRAD_SLOT(const OrtMemoryInfo*, Info, const OrtAllocator* allocator);
};

struct OrtApi {
  POOLGRAD_CALL(CreateStatus, OrtErrorCode code, const char* message);
  POOLGRAD_SKIP(1, 1);
  POOLGRAD_SLOT(const char*, GetErrorMessage, const OrtStatus* status);
  POOLGRAD_CALL(CreateEnv, OrtLoggingLevel level, const char* log_id, OrtEnv** env);
  POOLGRAD_SKIP(4, 5);
  POOLGRAD_CALL(DisableTelemetryEvents, const OrtEnv* env);
  POOLGRAD_CALL(CreateSession, const OrtEnv* env, const ORTCHAR_T* path, const OrtSessionOptions* options,
                OrtSession** session);
  POOLGRAD_CALL(CreateSessionFromArray, const OrtEnv* env, const void* model, size_t bytes,
                const OrtSessionOptions* options, OrtSession** session);
  POOLGRAD_CALL(Run, OrtSession* session, const OrtRunOptions* options, const char* const* input_names,
                const OrtValue* const* inputs, size_t input_count, const char* const* output_names,
                size_t output_count, OrtValue** outputs);
  POOLGRAD_CALL(CreateSessionOptions, OrtSessionOptions** options);
  POOLGRAD_SKIP(11, 16);
  POOLGRAD_CALL(DisableMemPattern, OrtSessionOptions* options);
  POOLGRAD_SKIP(18, 21);
  POOLGRAD_CALL(SetSessionLogSeverityLevel, OrtSessionOptions* options, int level);
  POOLGRAD_SKIP(23, 23);
  POOLGRAD_CALL(SetIntraOpNumThreads, OrtSessionOptions* options, int threads);
  POOLGRAD_SKIP(25, 25);
  POOLGRAD_CALL(CreateCustomOpDomain, const char* name, OrtCustomOpDomain** domain);
  POOLGRAD_CALL(CustomOpDomain_Add, OrtCustomOpDomain* domain, const OrtCustomOp* op);
  POOLGRAD_CALL(AddCustomOpDomain, OrtSessionOptions* options, OrtCustomOpDomain* domain);
  POOLGRAD_SKIP(29, 48);
  POOLGRAD_CALL(CreateTensorWithDataAsOrtValue, const OrtMemoryInfo* memory, void* data, size_t bytes,
                const int64_t* dims, size_t rank, ONNXTensorElementDataType type, OrtValue** value);
  POOLGRAD_SKIP(50, 50);
  POOLGRAD_CALL(GetTensorMutableData, OrtValue* value, void** data);
  POOLGRAD_SKIP(52, 56);
  POOLGRAD_CALL(CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo** info);
  POOLGRAD_CALL(SetTensorElementType, OrtTensorTypeAndShapeInfo* info, ONNXTensorElementDataType type);
  POOLGRAD_CALL(SetDimensions, OrtTensorTypeAndShapeInfo* info, const int64_t* dims, size_t rank);
  POOLGRAD_CALL(GetTensorElementType, const OrtTensorTypeAndShapeInfo* info, ONNXTensorElementDataType* type);
  POOLGRAD_CALL(GetDimensionsCount, const OrtTensorTypeAndShapeInfo* info, size_t* rank);
  POOLGRAD_CALL(GetDimensions, const OrtTensorTypeAndShapeInfo* info, int64_t* dims, size_t rank);
  POOLGRAD_CALL(GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo* info, const char** names, size_t rank);
  POOLGRAD_SKIP(64, 64);
  POOLGRAD_CALL(GetTensorTypeAndShape, const OrtValue* value, OrtTensorTypeAndShapeInfo** info);
  POOLGRAD_SKIP(66, 68);
  POOLGRAD_CALL(CreateCpuMemoryInfo, OrtAllocatorType allocator, OrtMemType type, OrtMemoryInfo** memory);
  POOLGRAD_SKIP(70, 77);
  POOLGRAD_CALL(GetAllocatorWithDefaultOptions, OrtAllocator** allocator);
  POOLGRAD_SKIP(79, 84);
  POOLGRAD_CALL(KernelInfoGetAttribute_float, const OrtKernelInfo* info, const char* name, float* value);
  POOLGRAD_CALL(KernelInfoGetAttribute_int64, const OrtKernelInfo* info, const char* name, int64_t* value);
  POOLGRAD_CALL(KernelInfoGetAttribute_string, const OrtKernelInfo* info, const char* name, char* text,
                size_t* size);
  POOLGRAD_CALL(KernelContext_GetInputCount, const OrtKernelContext* context, size_t* count);
  POOLGRAD_CALL(KernelContext_GetOutputCount, const OrtKernelContext* context, size_t* count);
  POOLGRAD_CALL(KernelContext_GetInput, const OrtKernelContext* context, size_t index, const OrtValue** value);
  POOLGRAD_CALL(KernelContext_GetOutput, OrtKernelContext* context, size_t index, const int64_t* dims,
                size_t rank, OrtValue** value);
  POOLGRAD_SLOT(void, ReleaseEnv, OrtEnv* env);
  POOLGRAD_SLOT(void, ReleaseStatus, OrtStatus* status);
  POOLGRAD_SLOT(void, ReleaseMemoryInfo, OrtMemoryInfo* memory);
  POOLGRAD_SLOT(void, ReleaseSession, OrtSession* session);
  POOLGRAD_SLOT(void, ReleaseValue, OrtValue* value);
  POOLGRAD_SKIP(97, 98);
  POOLGRAD_SLOT(void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo* info);
  POOLGRAD_SLOT(void, ReleaseSessionOptions, OrtSessionOptions* options);
  POOLGRAD_SKIP(101, 129);
  POOLGRAD_CALL(AddSessionConfigEntry, OrtSessionOptions* options, const char* key, const char* value);
  POOLGRAD_SKIP(131, 162);
  POOLGRAD_CALL(KernelInfoGetAttributeArray_int64, const OrtKernelInfo* info, const char* name, int64_t* values,
                size_t* count);
  POOLGRAD_SKIP(164, 175);
  POOLGRAD_CALL(RegisterAllocator, OrtEnv* env, OrtAllocator* allocator);
  POOLGRAD_CALL(UnregisterAllocator, OrtEnv* env, const OrtMemoryInfo* memory);
  POOLGRAD_SKIP(178, 227);
  POOLGRAD_CALL(RegisterCustomOpsLibrary_V2, OrtSessionOptions* options, const ORTCHAR_T* path);
  POOLGRAD_SKIP(229, 236);
  POOLGRAD_CALL(HasSessionConfigEntry, const OrtSessionOptions* options, const char* key, int* found);
  POOLGRAD_CALL(GetSessionConfigEntry, const OrtSessionOptions* options, const char* key, char* value,
                size_t* size);
  POOLGRAD_SKIP(239, 243);
  POOLGRAD_CALL(KernelInfo_GetNodeName, const OrtKernelInfo* info, char* name, size_t* size);
  POOLGRAD_SKIP(245, 266);
  POOLGRAD_CALL(ShapeInferContext_GetInputCount, const OrtShapeInferContext* context, size_t* count);
  POOLGRAD_CALL(ShapeInferContext_GetInputTypeShape, const OrtShapeInferContext* context, size_t index,
                OrtTensorTypeAndShapeInfo** info);
  POOLGRAD_CALL(ShapeInferContext_GetAttribute, const OrtShapeInferContext* context, const char* name,
                const OrtOpAttr** attribute);
  POOLGRAD_CALL(ShapeInferContext_SetOutputTypeShape, const OrtShapeInferContext* context, size_t index,
                const OrtTensorTypeAndShapeInfo* info);
  POOLGRAD_CALL(SetSymbolicDimensions, OrtTensorTypeAndShapeInfo* info, const char** names, size_t rank);
  POOLGRAD_CALL(ReadOpAttr, const OrtOpAttr* attribute, OrtOpAttrType type, void* data, size_t capacity,
                size_t* bytes);
  POOLGRAD_SKIP(273, 273);
  POOLGRAD_CALL(KernelContext_ParallelFor, const OrtKernelContext* context, void (*task)(void*, size_t),
                size_t count, size_t batches, void* state);
};

struct OrtCustomOp {
  uint32_t version;
  POOLGRAD_SKIP(1, 1);
  POOLGRAD_SLOT(const char*, GetName, const OrtCustomOp* op);
  POOLGRAD_SLOT(const char*, GetExecutionProviderType, const OrtCustomOp* op);
  POOLGRAD_SLOT(ONNXTensorElementDataType, GetInputType, const OrtCustomOp* op, size_t index);
  POOLGRAD_SLOT(size_t, GetInputTypeCount, const OrtCustomOp* op);
  POOLGRAD_SLOT(ONNXTensorElementDataType, GetOutputType, const OrtCustomOp* op, size_t index);
  POOLGRAD_SLOT(size_t, GetOutputTypeCount, const OrtCustomOp* op);
  POOLGRAD_SKIP(8, 8);
  POOLGRAD_SLOT(void, KernelDestroy, void* kernel);
  POOLGRAD_SLOT(OrtCustomOpInputOutputCharacteristic, GetInputCharacteristic, const OrtCustomOp* op, size_t index);
  POOLGRAD_SLOT(OrtCustomOpInputOutputCharacteristic, GetOutputCharacteristic, const OrtCustomOp* op, size_t index);
  POOLGRAD_SLOT(OrtMemType, GetInputMemoryType, const OrtCustomOp* op, size_t index);
  POOLGRAD_SLOT(int, GetVariadicInputMinArity, const OrtCustomOp* op);
  POOLGRAD_SLOT(int, GetVariadicInputHomogeneity, const OrtCustomOp* op);
  POOLGRAD_SLOT(int, GetVariadicOutputMinArity, const OrtCustomOp* op);
  POOLGRAD_SLOT(int, GetVariadicOutputHomogeneity, const OrtCustomOp* op);
  POOLGRAD_CALL(CreateKernelV2, const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** kernel);
  POOLGRAD_CALL(KernelComputeV2, void* kernel, OrtKernelContext* context);
  POOLGRAD_CALL(InferOutputShapeFn, const OrtCustomOp* op, OrtShapeInferContext* context);
  POOLGRAD_SLOT(int, GetStartVersion, const OrtCustomOp* op);
  POOLGRAD_SLOT(int, GetEndVersion, const OrtCustomOp* op);
  POOLGRAD_SLOT(size_t, GetMayInplace, int** inputs, int** outputs);
  POOLGRAD_SLOT(void, ReleaseMayInplace, int* inputs, int* outputs);
  POOLGRAD_SLOT(size_t, GetAliasMap, int** inputs, int** outputs);
  POOLGRAD_SLOT(void, ReleaseAliasMap, int* inputs, int* outputs);
};
/* clang-format on */

#undef POOLGRAD_SLOT
#undef POOLGRAD_CALL
#undef POOLGRAD_SKIP
