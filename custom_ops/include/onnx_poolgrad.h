/* Trains the bundle that `onnx-poolgrad bundle` writes, on onnxruntime.
 *
 * Names and paths are UTF-8. An int is 0 for success; after a failure, poolgrad_last_error tells the cause
 * and the state is as it was. Threads may share a trainer, and their calls take turns.
 */
#ifndef ONNX_POOLGRAD_H
#define ONNX_POOLGRAD_H

#include <stddef.h>
#include <stdint.h>

#ifndef POOLGRAD_API
#define POOLGRAD_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

struct OrtApiBase; /* of onnxruntime_c_api.h, which need not be included */
typedef struct PoolGradTrainer PoolGradTrainer;

/* The usual values of ONNX's TensorProto.DataType. */
enum { POOLGRAD_FLOAT = 1, POOLGRAD_INT32 = 6, POOLGRAD_INT64 = 7, POOLGRAD_FLOAT16 = 10 };

typedef struct PoolGradTensor {
  const char* name;
  int onnx_type;
  const int64_t* dims; /* -1 for a size that an input leaves open */
  size_t rank;
  const void* data; /* NULL, except in a prediction */
  size_t bytes;     /* 0 for an input */
} PoolGradTensor;

/* `runtime` is what OrtGetApiBase() returns. 0 threads means one for each core. Returns NULL on failure. */
POOLGRAD_API PoolGradTrainer* poolgrad_open(const struct OrtApiBase* runtime, const char* bundle,
                                            int threads);

/* Does not save. No other call on this trainer may be under way, or follow. Takes NULL too. */
POOLGRAD_API void poolgrad_close(PoolGradTrainer* trainer);

/* Why this thread's last failed call failed. */
POOLGRAD_API const char* poolgrad_last_error(void);

/* Copies one input of a batch, in row-major order. It stays until that input is fed again.
 * After a refusal the input counts as not fed, so that an older one never stands in for it. */
POOLGRAD_API int poolgrad_feed(PoolGradTrainer* trainer, const char* name, int onnx_type, const int64_t* dims,
                               size_t rank, const void* data);

/* Trains on the batch, and gives its loss before the step. `loss` may be NULL. */
POOLGRAD_API int poolgrad_step(PoolGradTrainer* trainer, float* loss);

/* Scores the batch in inference mode. Either pointer may be NULL. Only a classifier's accuracy is not NaN. */
POOLGRAD_API int poolgrad_evaluate(PoolGradTrainer* trainer, float* loss, float* accuracy);

/* The net's outputs for the batch, which needs no labels. They last until this thread predicts again. */
POOLGRAD_API int poolgrad_predict(PoolGradTrainer* trainer, const PoolGradTensor** outputs, size_t* count);

/* Writes the state into the bundle, all or nothing. Its model.onnx then has the new weights. */
POOLGRAD_API int poolgrad_save(PoolGradTrainer* trainer);

/* What a batch holds, and the trained weights with the running statistics. Both last until the close. */
POOLGRAD_API int poolgrad_inputs(PoolGradTrainer* trainer, const PoolGradTensor** inputs, size_t* count);
POOLGRAD_API int poolgrad_weights(PoolGradTrainer* trainer, const PoolGradTensor** weights, size_t* count);

/* Copy a weight out or in, in its own type. `bytes` must be its size. */
POOLGRAD_API int poolgrad_get_weight(PoolGradTrainer* trainer, const char* name, void* data, size_t bytes);
POOLGRAD_API int poolgrad_set_weight(PoolGradTrainer* trainer, const char* name, const void* data,
                                     size_t bytes);

/* The rate that the warm-up and the schedule scale. It is part of the state. */
POOLGRAD_API int poolgrad_set_learning_rate(PoolGradTrainer* trainer, float rate);

/* How many steps the state has taken, those in Python too. */
POOLGRAD_API int poolgrad_steps(PoolGradTrainer* trainer, int64_t* steps);

#ifdef __cplusplus
}
#endif

#endif
