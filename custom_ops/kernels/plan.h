// What a kernel gives the runner. Like problem.h, this header defines no functions.
#pragma once

#include "kernels/problem.h"

namespace poolgrad {

constexpr size_t kScratchAlignment = 64;

// How a plan's work divides. A unit, such as a plane, writes outputs that no other unit touches.
struct Work {
  int64_t units;
  size_t scratch_bytes;  // for one task; must not grow with the batch
  int64_t grain;         // every task but the last gets a multiple of this many units
};

// A kernel prepared for one Problem. It is made once for each node and shape, and then run by many threads
// at once, so its tables are built by its constructor and never change.
class Plan {
 public:
  Plan();
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan();

  virtual Work work() const = 0;

  // Computes a range of units. The ranges depend on the Problem alone, never on the number of threads.
  // `scratch` belongs to this call, is aligned to kScratchAlignment, and starts with arbitrary contents.
  //
  // Returning false hands the whole computation to the next kernel in the list. That is the answer to data
  // which a kernel cannot serve: an index into another plane, or a bad index or position, for which the
  // general kernel has the message.
  virtual bool run(const Tensors& tensors, Range units, void* scratch) const = 0;
};

// Returns a plan made with `new`, which the caller owns, or null to decline. No tensor is empty.
using Planner = Plan* (*)(const Problem& problem);

}  // namespace poolgrad
