#include "kernels/runner.h"

#include <algorithm>
#include <stdexcept>

namespace poolgrad {
namespace {

// A task should move enough bytes to be worth waking a thread; past that, more tasks balance the load.
constexpr int64_t kTaskBytes = 128 * 1024;
constexpr int64_t kMaxTasks = 256;

constexpr size_t kCachedShapes = 8;

bool same_sizes(const Problem& a, const Problem& b) {
  const auto same = [](const Axis& p, const Axis& q) { return p.size == q.size && p.output == q.output; };
  return a.batch == b.batch && a.channels == b.channels && a.rank == b.rank &&
         std::equal(a.axes, a.axes + kMaxAxes, b.axes, same);
}

int64_t units_per_task(const Problem& problem, const Work& work) {
  const int64_t bytes = problem.batch * problem.channels * (problem.x_plane + problem.y_plane) *
                        static_cast<int64_t>(element_size(problem.type));
  const int64_t tasks = std::clamp<int64_t>(bytes / kTaskBytes, 1, kMaxTasks);
  const int64_t grain = std::max<int64_t>(work.grain, 1);
  return (work.units + tasks * grain - 1) / (tasks * grain) * grain;
}

// One run of one plan.
class Job {
 public:
  Job(const Problem& problem, const Plan& plan, const Tensors& tensors, ScratchPool& scratch)
      : plan_(plan),
        tensors_(tensors),
        scratch_(scratch),
        work_(plan.work()),
        step_(units_per_task(problem, work_)) {}

  // False if the plan declined the data.
  bool run(const Executor& executor) {
    const auto tasks = static_cast<size_t>((work_.units + step_ - 1) / step_);
    size_t next = 0;
    if (tasks > 1) {
      first_failed_ = tasks;
      executor.parallel_for(tasks, try_task, this);
      next = first_failed_;
    }
    // A task that failed on the pool fails again here, where it may throw. Starting from the earliest makes
    // the message independent of the threads' timing.
    while (next < tasks && run_task(next)) ++next;
    return next == tasks;
  }

 private:
  bool run_task(size_t task) const {
    const int64_t begin = static_cast<int64_t>(task) * step_;
    const ScratchPool::Lease scratch(scratch_, work_.scratch_bytes);
    return plan_.run(tensors_, {begin, std::min(begin + step_, work_.units)}, scratch.data());
  }

  static void try_task(void* state, size_t task) noexcept {
    Job& job = *static_cast<Job*>(state);
    try {
      if (job.run_task(task)) return;
    } catch (...) {
      // Thrown again by run.
    }
    const std::lock_guard<std::mutex> lock(job.mutex_);
    job.first_failed_ = std::min(job.first_failed_, task);
  }

  const Plan& plan_;
  const Tensors& tensors_;
  ScratchPool& scratch_;
  const Work work_;
  const int64_t step_;
  std::mutex mutex_;
  size_t first_failed_ = 0;
};

}  // namespace

bool suits_fast_kernels(const Problem& problem) {
  return std::all_of(problem.axes, problem.axes + kMaxAxes, [](const Axis& axis) {
    const int64_t extent = (axis.kernel - 1) * axis.dilation + 1;
    return std::max({extent, axis.stride, axis.pad_begin, axis.pad_end}) <= axis.size + fast::kMaxOvershoot;
  });
}

void Runner::run(const Problem& problem, const Tensors& tensors, const Executor& executor) {
  if (problem.batch == 0 || problem.channels == 0) return;
  const std::unique_ptr<Planned, Release> planned(acquire(problem));
  for (const auto& plan : planned->plans) {
    if (plan && Job(problem, *plan, tensors, scratch_).run(executor)) return;
  }
  throw std::logic_error("no kernel took the data");
}

Runner::Planned* Runner::acquire(const Problem& problem) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = std::find_if(recent_.begin(), recent_.end(),
                                  [&](const Planned& entry) { return same_sizes(entry.problem, problem); });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    std::list<Planned> made(1);
    made.front().problem = problem;
    std::unique_ptr<Plan>* plan = made.front().plans;
    if (isa_ && suits_fast_kernels(problem)) plan->reset(fast::plan(problem, *isa_));
    for (const Planner planner : general::kPlanners) (++plan)->reset(planner(problem));

    size_t newer = 0;
    recent_.remove_if([&](const Planned& entry) { return ++newer >= kCachedShapes && entry.users == 0; });
    recent_.splice(recent_.begin(), made);
  }
  ++recent_.front().users;
  return &recent_.front();
}

}  // namespace poolgrad
