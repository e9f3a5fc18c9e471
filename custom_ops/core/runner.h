// Chooses a node's kernel and runs it.
#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "core/operator.h"

namespace poolgrad {

// The widest instruction set that both this CPU and ONNX_POOLGRAD_ISA allow. Reads the variable on each call.
Isa chosen_isa();

// Serves one node, and keeps the plans for its last few shapes. Any number of threads may call run at once.
class Runner {
 public:
  using MakeOutput = std::function<void*(size_t index, const Shape& shape)>;

  Runner(const Operator& op, const Attributes& attributes, int64_t cores)
      : op_(op), instance_(op.instantiate(attributes)), isa_(chosen_isa()), cores_(cores) {}

  // After an Error the outputs hold arbitrary values.
  void run(const Inputs& inputs, const void* const* data, const MakeOutput& make_output,
           const Executor& executor);

 private:
  struct Planned {
    Inputs inputs;
    Shapes outputs;
    size_t kernel = 0;
    std::unique_ptr<Plan> plan;  // null if every output is empty
    // Counted here because a shared_ptr would tie the binary to a recent glibc. Rises only under the mutex.
    std::atomic<int> users{0};
  };

  Planned* acquire(const Inputs& inputs);

  // Moves `kernel` on to the first that does not decline.
  std::unique_ptr<Plan> first_plan(const Inputs& inputs, size_t& kernel) const;

  const Operator& op_;
  const Instance instance_;
  const Isa isa_;
  const int64_t cores_;
  std::mutex mutex_;
  std::list<Planned> recent_;  // most recently used first
};

}  // namespace poolgrad
