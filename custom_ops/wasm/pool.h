// The threads of the WebAssembly module.
#pragma once

#include <atomic>

#include "core/plan.h"

namespace poolgrad {

// Serves one calling thread. That works too, and waits only for tasks that have begun: a browser may start
// a worker late or never, and its main thread may not sleep.
class Pool : public Executor {
 public:
  // Starts workers until there are so many threads, with the caller's.
  void grow(int threads);
  int threads() const { return threads_; }

  void parallel_for(size_t count, void (*task)(void* state, size_t i), void* state) const override;

 private:
  struct Phase {
    int count;
    void (*task)(void*, size_t);
    void* state;
  };

  [[noreturn]] void serve() const;
  bool run_a_task() const;

  int threads_ = 1;
  mutable Phase phase_{};  // changes only while no task is unfinished
  mutable std::atomic<int> unclaimed_{0}, unfinished_{0}, sleepers_{0};
};

}  // namespace poolgrad
