#include "core/plan.h"

#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

namespace poolgrad {
namespace {

// More tasks than this no longer improve the balance.
constexpr int64_t kMostTasks = 256;

// Tests get a new buffer of the exact size, full of NaN, so that a stray access or a stale value shows.
#ifdef POOLGRAD_CHECKED_SCRATCH
constexpr bool kChecked = true;
#else
constexpr bool kChecked = false;
#endif

// A larger buffer goes back to the system at the end of its scope.
constexpr int64_t kMostKeptBytes = kChecked ? 0 : 64 << 20;

struct Buffer {
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, std::align_val_t{kScratchAlignment}); }
  };
  std::unique_ptr<void, Free> memory;
  int64_t bytes = 0;
};

thread_local std::vector<Buffer> buffers;
thread_local size_t buffers_in_use = 0;

}  // namespace

Split::Split(int64_t units, int64_t bytes, const Tuning& tuning)
    : units(units),
      step(max(1, ceil_div(units, min(kMostTasks, max(1, bytes / tuning.task_bytes))))),
      tasks(ceil_div(units, step)) {}

Scratch::Scratch(int64_t bytes) {
  if (buffers_in_use == buffers.size()) buffers.emplace_back();
  Buffer& buffer = buffers[buffers_in_use];
  if (buffer.bytes < bytes) {
    buffer = {};
    if (bytes > PTRDIFF_MAX) throw std::bad_alloc();  // where addresses have 32 bits
    buffer.memory.reset(::operator new(bytes, std::align_val_t{kScratchAlignment}));
    buffer.bytes = bytes;
    if (kChecked) std::memset(buffer.memory.get(), 0xff, bytes);
  }
  data_ = buffer.memory.get();
  ++buffers_in_use;
}

Scratch::~Scratch() {
  if (Buffer& buffer = buffers[--buffers_in_use]; buffer.bytes > kMostKeptBytes) buffer = {};
}

void Call::run_tasks(int64_t tasks, void (*body)(const void*, int64_t), const void* state) const {
  if (tasks == 1) return body(state, 0);
  std::mutex mutex;
  std::exception_ptr failure;
  int64_t failed = tasks;
  auto guarded = [&](int64_t task) {
    try {
      body(state, task);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(mutex);
      if (task < failed) failure = std::current_exception();
      failed = min(failed, task);
    }
  };
  const auto each = [](void* run, size_t i) {
    (*static_cast<decltype(guarded)*>(run))(static_cast<int64_t>(i));
  };
  executor.parallel_for(tasks, each, &guarded);
  if (failure) std::rethrow_exception(failure);
}

Executor::~Executor() = default;
Plan::Plan() = default;
Plan::~Plan() = default;

}  // namespace poolgrad
