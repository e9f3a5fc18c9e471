// Takes a step for each line of its input, and prints the loss: steps RUNTIME BUNDLE THREADS BATCH_FOLDER
// For each input the folder has a file with its rank and sizes as int64, and then its items.
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "include/onnx_poolgrad.h"

int main(int /*count*/, char** arguments) {
  const auto base =
      reinterpret_cast<const OrtApiBase* (*)()>(dlsym(dlopen(arguments[1], RTLD_NOW), "OrtGetApiBase"));
  PoolGradTrainer* trainer = poolgrad_open(base(), arguments[2], std::stoi(arguments[3]));
  const PoolGradTensor* inputs = nullptr;
  size_t count = 0;
  bool has_failed = !trainer || poolgrad_inputs(trainer, &inputs, &count);
  std::vector<std::vector<int64_t>> files(count);
  for (size_t i = 0; i < count; ++i) {
    const auto path = std::filesystem::path(arguments[4]) / inputs[i].name;
    if (!std::filesystem::exists(path)) continue;
    const auto bytes = static_cast<std::streamsize>(std::filesystem::file_size(path));
    files[i].resize(bytes / sizeof(int64_t) + 1);
    std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(files[i].data()), bytes);
  }
  for (std::string line; !has_failed && std::getline(std::cin, line);) {
    for (size_t i = 0; i < count; ++i) {
      if (files[i].empty()) continue;
      const int64_t rank = files[i][0], *dims = &files[i][1];
      has_failed |= poolgrad_feed(trainer, inputs[i].name, inputs[i].onnx_type, dims, rank, dims + rank) != 0;
    }
    float loss = 0;
    has_failed = has_failed || poolgrad_step(trainer, &loss) != 0;
    if (!has_failed) std::printf("%.9g\n", loss);
    std::fflush(stdout);
  }
  if (has_failed) std::fprintf(stderr, "%s\n", poolgrad_last_error());
  poolgrad_close(trainer);
  return has_failed;
}
