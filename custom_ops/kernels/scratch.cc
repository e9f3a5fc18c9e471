#include "kernels/scratch.h"

#include "kernels/plan.h"

namespace poolgrad {

ScratchPool::Lease::Lease(ScratchPool& pool, size_t bytes) : pool_(pool) {
  if (bytes == 0) return;
  {
    const std::lock_guard<std::mutex> lock(pool_.mutex_);
    if (!pool_.idle_.empty()) held_.splice(held_.end(), pool_.idle_, pool_.idle_.begin());
  }
  if (held_.empty()) held_.emplace_back();
  Buffer& buffer = held_.front();
  size_t space = bytes + kScratchAlignment - 1;
  if (buffer.bytes < space) {
    buffer.storage.reset();
    buffer.storage.reset(new char[space]);
    buffer.bytes = space;
  }
  data_ = buffer.storage.get();
  std::align(kScratchAlignment, bytes, data_, space);
}

ScratchPool::Lease::~Lease() {
  if (held_.empty()) return;
  const std::lock_guard<std::mutex> lock(pool_.mutex_);
  pool_.idle_.splice(pool_.idle_.begin(), held_);
}

}  // namespace poolgrad
