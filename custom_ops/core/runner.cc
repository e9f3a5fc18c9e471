#include "core/runner.h"

#include <algorithm>
#include <cstdlib>

#include "core/cpu.h"

#ifndef _WIN32
#include <unistd.h>
#endif

namespace poolgrad {
namespace {

constexpr size_t kCachedShapes = 8;

Isa widest_isa() {
  const CpuFeatures& cpu = cpu_features();
  return cpu.avx512 ? kAvx512 : cpu.avx2 ? kAvx2 : kBaseline;
}

// A system that overcommits may grant an allocation that it cannot back, and kill the process once the
// kernel writes to it. Windows does not, so there the allocation itself fails.
void check_fits_in_memory([[maybe_unused]] const Shape& shape, [[maybe_unused]] int64_t bytes) {
#ifndef _WIN32
  static const int64_t memory = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  if (memory > 0 && bytes > memory) {
    fail("the result of shape ", shape, " needs ", bytes, " bytes, expected at most the machine's memory of ",
         memory);
  }
#endif
}

}  // namespace

Isa chosen_isa() {
  const char* name = std::getenv("ONNX_POOLGRAD_ISA");
  const Attributes setting = {{"ONNX_POOLGRAD_ISA", name && *name ? name : "avx512"}};
  return std::min(widest_isa(), Isa(setting.choice("ONNX_POOLGRAD_ISA", {"baseline", "avx2", "avx512"})));
}

void Runner::run(const Inputs& inputs, const void* const* data, const MakeOutput& make_output,
                 const Executor& executor) {
  const auto release = [](Planned* planned) { --planned->users; };
  const std::unique_ptr<Planned, decltype(release)> planned(acquire(inputs), release);
  std::vector<void*> outputs(planned->outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = make_output(i, planned->outputs[i]);

  const Call call{data, outputs.data(), executor};
  if (!planned->plan || planned->plan->run(call)) return;
  size_t kernel = planned->kernel + 1;
  while (!first_plan(inputs, kernel)->run(call)) ++kernel;
}

std::unique_ptr<Plan> Runner::first_plan(const Inputs& inputs, size_t& kernel) const {
  Tuning tuning = kTuning;
  tuning.cores = cores_;
  for (; kernel < op_.kernels.size(); ++kernel) {
    for (int isa = isa_; isa >= 0; --isa) {
      if (Plan* plan = instance_.plan(inputs, kernel, isa, tuning)) return std::unique_ptr<Plan>(plan);
    }
  }
  throw std::logic_error("no kernel took the data");
}

Runner::Planned* Runner::acquire(const Inputs& inputs) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = std::find_if(recent_.begin(), recent_.end(), [&](const Planned& entry) {
    return entry.inputs.shapes == inputs.shapes && entry.inputs.sizes == inputs.sizes;
  });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    instance_.check(inputs);
    std::list<Planned> made(1);
    Planned& planned = made.front();
    planned.inputs = inputs;
    planned.outputs = instance_.output_shapes(inputs);
    int64_t bytes = 0;
    for (size_t i = 0; i < planned.outputs.size(); ++i) {
      const Port& port = op_.output(i);
      const int64_t count = checked_count(text(port.name) + "'s shape", planned.outputs[i]);
      bytes += count * element_size(port.type.value_or(inputs.type));
      check_fits_in_memory(planned.outputs[i], bytes);
    }
    if (bytes > 0) planned.plan = first_plan(inputs, planned.kernel);

    size_t newer = 0;
    recent_.remove_if([&](const Planned& entry) { return ++newer >= kCachedShapes && entry.users == 0; });
    recent_.splice(recent_.begin(), made);
  }
  ++recent_.front().users;
  return &recent_.front();
}

}  // namespace poolgrad
