// Trains the bundle of make_bundle.py for 100 more steps: train ONNXRUNTIME_LIBRARY BUNDLE
#include <onnx_poolgrad.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

// An app that links to onnxruntime just calls OrtGetApiBase().
static const OrtApiBase* load_runtime(const char* path) {
#ifdef _WIN32
  const HMODULE library = LoadLibraryA(path);
  auto* get = library ? reinterpret_cast<void*>(GetProcAddress(library, "OrtGetApiBase")) : nullptr;
#else
  void* library = dlopen(path, RTLD_NOW);
  void* get = library ? dlsym(library, "OrtGetApiBase") : nullptr;
#endif
  return get ? reinterpret_cast<const OrtApiBase* (*)()>(get)() : nullptr;
}

static void check(int status) {
  if (status == 0) return;
  std::fprintf(stderr, "%s\n", poolgrad_last_error());
  std::exit(1);
}

int main(int count, char** arguments) {
  const OrtApiBase* runtime = count == 3 ? load_runtime(arguments[1]) : nullptr;
  if (!runtime) {
    std::fprintf(stderr, "usage: train ONNXRUNTIME_LIBRARY BUNDLE, with a library that loads\n");
    return 2;
  }
  PoolGradTrainer* trainer = poolgrad_open(runtime, arguments[2], 1);
  check(trainer == nullptr);

  int64_t step = 0, labels[16];
  float x[64], loss = 0, accuracy = 0;
  const int64_t dims[] = {16, 4};
  check(poolgrad_steps(trainer, &step));
  for (const int64_t end = step + 100; step < end; ++step) {
    for (int i = 0; i < 64; ++i) x[i] = static_cast<float>((64 * step + i) * (64 * step + i) % 101 - 50) / 64;
    for (int i = 0; i < 16; ++i) labels[i] = std::max_element(x + 4 * i, x + 4 * i + 3) - (x + 4 * i);
    check(poolgrad_feed(trainer, "x", POOLGRAD_FLOAT, dims, 2, x));
    check(poolgrad_feed(trainer, "labels", POOLGRAD_INT64, dims, 1, labels));
    check(poolgrad_step(trainer, &loss));
  }
  check(poolgrad_evaluate(trainer, &loss, &accuracy));
  check(poolgrad_save(trainer));
  poolgrad_close(trainer);
  std::printf("step %" PRId64 ": loss %.4f, accuracy %.2f\n", step, loss, accuracy);
}
