// All that a kernel sees of the runtime: its tensors, the threads and scratch memory.
#pragma once

#include "core/basics.h"

namespace poolgrad {

// The sizes at which kernels change their ways. Tests shrink them, to reach every way with small tensors.
struct Tuning {
  int64_t tile_bytes;    // worked on at a time in the first-level cache
  int64_t block_bytes;   // and in the second
  int64_t stream_bytes;  // an output of this size would leave the cache before its reader came to it
  int64_t task_bytes;    // a task that moves fewer is not worth waking a thread
  int64_t cores;         // may decide how outputs are shared out, never where a sum is cut
};

constexpr Tuning kTuning = {12 << 10, 256 << 10, 12 << 20, 128 << 10, 1};

// Cuts units of work, which move `bytes` in all, into tasks. The cut depends on these sizes alone, so partial
// sums that are kept by task and added in order have the same bits at any thread count.
struct Split {
  Split(int64_t units, int64_t bytes, const Tuning& tuning);
  POOLGRAD_INLINED Range of(int64_t task) const { return {task * step, min(units, (task + 1) * step)}; }

  int64_t units, step, tasks;
};

constexpr size_t kScratchAlignment = 64;

// Memory with arbitrary contents, for one scope: within a task, or around the phases that share it. It comes
// from a stack of the calling thread that all nodes use, so a node holds none between its runs.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class E>
  POOLGRAD_INLINED E* as() const {
    return static_cast<E*>(data_);
  }

 private:
  void* data_;
};

class Executor {
 public:
  virtual ~Executor();

  // Calls task(state, i), which never throws, for each i < count, in any order and on any threads, and waits.
  virtual void parallel_for(size_t count, void (*task)(void* state, size_t i), void* state) const = 0;
};

// One run of a node. Its tensors are dense and aligned only to their element. Only an InPlace pair overlaps.
struct Call {
  template <class E>
  POOLGRAD_INLINED const E* input(int index) const {
    return static_cast<const E*>(inputs[index]);
  }

  template <class E>
  POOLGRAD_INLINED E* output(int index) const {
    return static_cast<E*>(outputs[index]);
  }

  // One parallel phase: calls body(task) for each task and waits. Rethrows the earliest task's exception.
  template <class Body>
  void parallel(int64_t tasks, const Body& body) const {
    run_tasks(tasks, [](const void* state, int64_t i) { (*static_cast<const Body*>(state))(i); }, &body);
  }

  void run_tasks(int64_t tasks, void (*body)(const void* state, int64_t task), const void* state) const;

  const void* const* inputs;
  void* const* outputs;
  const Executor& executor;
};

// A kernel prepared for one node's shapes. Many threads may run it at once, so it never changes. A net keeps
// hundreds, so it holds small tables at most.
class Plan {
 public:
  Plan();
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan();

  // Returning false hands the whole computation to the next kernel in the list. That is the answer to data
  // which a kernel cannot serve, such as a bad index, for which the general kernel throws the message.
  virtual bool run(const Call& call) const = 0;
};

// The plan that calls run(call), which returns as Plan::run does.
template <class Run>
Plan* plan_of(const Run& run) {
  struct Closure final : Plan {
    explicit Closure(const Run& run) : body(run) {}
    bool run(const Call& call) const override { return body(call); }
    Run body;
  };
  return new Closure(run);
}

}  // namespace poolgrad
