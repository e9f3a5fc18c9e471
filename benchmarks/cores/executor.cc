// Stands between onnxruntime and the native library. It tells the kernels that there are many threads, runs
// their tasks one by one, and works out how long so many cores would have taken.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <map>
#include <string>
#include <vector>

#include "host/ort_abi.h"

namespace {

// What it takes to wake a spinning pool and wait for it, and for a thread to claim a task.
constexpr double kForkAndJoinSeconds = 5e-6, kClaimSeconds = 2e-7;

struct Times {
  double measured = 0, simulated = 0;
};

struct Kernel {
  std::string op;
  OrtStatus* (*compute)(void*, OrtKernelContext*);
};

const OrtApiBase* runtime;
const OrtApi* real;
OrtApi patched;
std::map<const OrtCustomOp*, OrtCustomOp> originals;
std::map<void*, Kernel> kernels;
std::map<std::string, Times> times;
double saved = 0;  // by the phases so far
bool is_in_phase = false;

// The thread's own clock, which other work on the machine does not advance.
double now() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

const char* cores() { return std::getenv("SIMULATED_CORES"); }

// Each task goes to the core that is free first. A phase within a task stays on that task's core.
OrtStatus* parallel_for(const OrtKernelContext* /*context*/, void (*task)(void*, size_t), size_t count,
                        size_t /*batches*/, void* state) {
  std::vector<double> busy_until(std::strtoul(cores(), nullptr, 10));
  if (is_in_phase || busy_until.size() == 1) {
    for (size_t i = 0; i < count; ++i) task(state, i);
    return nullptr;
  }
  is_in_phase = true;
  const double began = now();
  double last = began;
  for (size_t i = 0; i < count; ++i) {
    task(state, i);
    const double ended = now();
    *std::min_element(busy_until.begin(), busy_until.end()) += ended - last + kClaimSeconds;
    last = ended;
  }
  saved += last - began - *std::max_element(busy_until.begin(), busy_until.end()) - kForkAndJoinSeconds;
  is_in_phase = false;
  return nullptr;
}

OrtStatus* config_entry(const OrtSessionOptions* options, const char* key, char* value, size_t* size) {
  if (std::strcmp(key, "onnx_poolgrad.threads") != 0)
    return real->GetSessionConfigEntry(options, key, value, size);
  *size = std::strlen(cores()) + 1;
  if (value) std::memcpy(value, cores(), *size);
  return nullptr;
}

OrtStatus* create(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** kernel) {
  const OrtCustomOp& original = originals.at(op);
  OrtStatus* status = original.CreateKernelV2(op, api, info, kernel);
  if (!status) kernels[*kernel] = {op->GetName(op), original.KernelComputeV2};
  return status;
}

OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  const Kernel& known = kernels.at(kernel);
  const double began = now(), saved_before = saved;
  OrtStatus* status = known.compute(kernel, context);
  const double taken = now() - began;
  times[known.op].measured += taken;
  times[known.op].simulated += taken - (saved - saved_before);
  return status;
}

OrtStatus* add_op(OrtCustomOpDomain* domain, const OrtCustomOp* op) {
  originals[op] = *op;
  const_cast<OrtCustomOp*>(op)->CreateKernelV2 = create;
  const_cast<OrtCustomOp*>(op)->KernelComputeV2 = compute;
  return real->CustomOpDomain_Add(domain, op);
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  runtime = base;
  real = base->GetApi(ORT_API_VERSION);
  patched = *real;
  patched.KernelContext_ParallelFor = parallel_for;
  patched.GetSessionConfigEntry = config_entry;
  patched.CustomOpDomain_Add = add_op;
  const OrtApiBase between = {
      [](uint32_t version) { return version == ORT_API_VERSION ? &patched : runtime->GetApi(version); },
      base->GetVersionString};
  void* const library = dlopen(std::getenv("SIMULATED_LIBRARY"), RTLD_NOW);
  return reinterpret_cast<decltype(&RegisterCustomOps)>(dlsym(library, "RegisterCustomOps"))(options,
                                                                                             &between);
}

// A line for each operator, with its measured and its simulated seconds since the last call.
extern "C" const char* take_times() {
  static std::string lines;
  lines.clear();
  for (const auto& [op, each] : times) {
    lines += op + " " + std::to_string(each.measured) + " " + std::to_string(each.simulated) + "\n";
  }
  times.clear();
  return lines.c_str();
}
