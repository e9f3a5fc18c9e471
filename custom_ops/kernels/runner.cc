#include "kernels/runner.h"

#include <algorithm>
#include <exception>

#include "kernels/general/general.h"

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
    if (tasks == 1) {
      run_task(0);
    } else {
      executor.parallel_for(
          tasks, [](void* job, size_t task) { static_cast<Job*>(job)->run_task(task); }, this);
    }
    if (error_) std::rethrow_exception(error_);
    return !first_failed_;
  }

 private:
  void run_task(size_t task) noexcept {
    const int64_t begin = static_cast<int64_t>(task) * step_;
    std::exception_ptr error;
    try {
      const ScratchPool::Lease scratch(scratch_, work_.scratch_bytes);
      if (plan_.run(tensors_, {begin, std::min(begin + step_, work_.units)}, scratch.data())) return;
    } catch (...) {
      error = std::current_exception();
    }
    // The earliest task's failure is kept, so that the message does not depend on the threads' timing.
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!first_failed_ || task < *first_failed_) {
      first_failed_ = task;
      error_ = error;
    }
  }

  const Plan& plan_;
  const Tensors& tensors_;
  ScratchPool& scratch_;
  const Work work_;
  const int64_t step_;
  std::mutex mutex_;
  std::optional<size_t> first_failed_;
  std::exception_ptr error_;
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
  const std::shared_ptr<const Planned> found = planned(problem);
  for (const auto& plan : found->plans) {
    if (Job(problem, *plan, tensors, scratch_).run(executor)) return;
  }
}

std::shared_ptr<const Runner::Planned> Runner::planned(const Problem& problem) {
  const std::lock_guard<std::mutex> lock(mutex_);
  auto found = std::find_if(recent_.begin(), recent_.end(),
                            [&](const auto& entry) { return same_sizes(entry->problem, problem); });
  if (found == recent_.end()) {
    auto entry = std::make_shared<Planned>();
    entry->problem = problem;
    const auto add = [&](Plan* made) {
      if (std::unique_ptr<Plan> plan{made}) entry->plans.push_back(std::move(plan));
    };
    if (isa_ && suits_fast_kernels(problem)) add(fast::plan(problem, *isa_));
    for (const Planner planner : general::kPlanners) add(planner(problem));

    if (recent_.size() == kCachedShapes) recent_.pop_back();
    found = recent_.insert(recent_.end(), std::move(entry));
  }
  std::rotate(recent_.begin(), found, found + 1);
  return recent_.front();
}

}  // namespace poolgrad
