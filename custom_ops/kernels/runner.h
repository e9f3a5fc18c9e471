// Chooses a kernel for a Problem and runs it on a thread pool.
#pragma once

#include <atomic>
#include <iterator>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "kernels/fast/fast.h"
#include "kernels/general/general.h"
#include "kernels/plan.h"
#include "kernels/scratch.h"

namespace poolgrad {

class Executor {
 public:
  virtual ~Executor() = default;

  // Calls task(state, i) once for each i < count, in any order and on any threads, and waits for them all.
  // A task never throws.
  virtual void parallel_for(size_t count, void (*task)(void* state, size_t i), void* state) const = 0;
};

// Whether `problem` meets the precondition of fast::plan.
bool suits_fast_kernels(const Problem& problem);

// Serves one node, so all its Problems have the same op, type and attributes. Any number of threads may call
// run at once. Once a shape has been seen, running it again allocates nothing.
class Runner {
 public:
  // Without an instruction set, only the general kernels are used.
  explicit Runner(std::optional<fast::Isa> isa) : isa_(isa) {}

  // Throws Error for a bad index or position, after which the outputs hold arbitrary values.
  void run(const Problem& problem, const Tensors& tensors, const Executor& executor);

 private:
  struct Planned {
    Problem problem;
    std::unique_ptr<Plan> plans[1 + std::size(general::kPlanners)];  // best first; null where declined
    // Counted here because a shared_ptr would tie the binary to a recent glibc. Rises only under the mutex.
    std::atomic<int> users{0};
  };

  struct Release {
    void operator()(Planned* planned) const { --planned->users; }
  };

  Planned* acquire(const Problem& problem);

  const std::optional<fast::Isa> isa_;
  ScratchPool scratch_;
  std::mutex mutex_;
  std::list<Planned> recent_;  // most recently used first
};

}  // namespace poolgrad
