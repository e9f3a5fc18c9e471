#include "wasm/pool.h"

#include <thread>

namespace poolgrad {
namespace {

// About 100 microseconds, which bridges the gap between two nodes.
constexpr int kSpins = 1 << 17;

}  // namespace

void Pool::grow(int threads) {
  for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
}

void Pool::parallel_for(size_t count, void (*task)(void*, size_t), void* state) const {
  if (const bool is_nested = unfinished_ > 0; threads_ == 1 || is_nested) {
    for (size_t i = 0; i < count; ++i) task(state, i);
    return;
  }
  phase_ = {static_cast<int>(count), task, state};
  unfinished_ = phase_.count;
  unclaimed_ = phase_.count;
#ifdef __wasm__
  if (sleepers_ > 0) __builtin_wasm_memory_atomic_notify(reinterpret_cast<int*>(&unclaimed_), count - 1);
#endif
  while (unfinished_ > 0) run_a_task();
}

bool Pool::run_a_task() const {
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    phase_.task(phase_.state, phase_.count - left);
    --unfinished_;
    return true;
  }
  return false;
}

void Pool::serve() const {
  while (true) {
    for (int idle = 0; idle < kSpins;) idle = run_a_task() ? 0 : idle + 1;
    ++sleepers_;
#ifdef __wasm__
    __builtin_wasm_memory_atomic_wait32(reinterpret_cast<int*>(&unclaimed_), 0, -1);
#endif
    --sleepers_;
  }
}

}  // namespace poolgrad
