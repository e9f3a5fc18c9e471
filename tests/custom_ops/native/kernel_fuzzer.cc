#include <cstdio>
#include <cstdlib>

#include "trial.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  using namespace poolgrad::test;
  static const bool verbose = std::getenv("POOLGRAD_PRINT_TRIALS") != nullptr;
  Choices choices(bytes, size);
  const std::optional<Trial> trial = draw_trial(choices);
  if (!trial) return 0;
  if (verbose) std::fprintf(stderr, "%s\n", describe(*trial).c_str());
  run_trial(*trial, 10'000);
  return 0;
}
