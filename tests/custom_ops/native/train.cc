// Fits one made-up batch with the C++ snippet of docs/c-api.md, and prints each loss: train LIBRARY STEP
#include <cmath>
#include <cstdio>

#include "manual.h"

int main(int, char** argv) {
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  Ort::Session session = open_session(env, argv[1], argv[2]);
  Ort::AllocatorWithDefaultOptions allocator;

  constexpr int64_t kBatch = 4;
  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  shape[0] = kBatch;
  Ort::Value images = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  Ort::Value labels = Ort::Value::CreateTensor<int64_t>(allocator, &kBatch, 1);
  const size_t pixels = images.GetTensorTypeAndShapeInfo().GetElementCount();
  for (size_t i = 0; i < pixels; ++i) images.GetTensorMutableData<float>()[i] = static_cast<float>(i % 7);
  for (int64_t i = 0; i < kBatch; ++i) labels.GetTensorMutableData<int64_t>()[i] = i;

  Feeds feeds;
  feeds.insert_or_assign(session.GetInputNameAllocated(0, allocator).get(), std::move(images));
  feeds.insert_or_assign("labels", std::move(labels));
  // A batch with a NaN must be refused, and leave no trace in the losses that follow.
  float& pixel = feeds.at(session.GetInputNameAllocated(0, allocator).get()).GetTensorMutableData<float>()[0];
  pixel = NAN;
  try {
    train_step(session, feeds);
    return 1;
  } catch (const std::runtime_error&) {
    pixel = 0;
  }
  for (int step = 0; step < 30; ++step) std::printf("%g\n", train_step(session, feeds));
}
