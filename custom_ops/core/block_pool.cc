#include "core/block_pool.h"

#include <algorithm>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace poolgrad {
namespace {

constexpr size_t kGrain = 256;
constexpr size_t kHugePage = size_t{1} << 21;

size_t rounded_up(size_t bytes, size_t grain) { return (bytes + grain - 1) / grain * grain; }

}  // namespace

// Regions double, so that few suffice. What no tensor has touched takes no memory.
void BlockPool::grow(size_t bytes) {
  size_t total = 0;
  for (const auto& region : regions_) total += region.second;
  bytes = rounded_up(std::max(bytes, std::min(total, largest_spare_)), kHugePage);
  auto* start = static_cast<char*>(operator new(bytes, std::align_val_t{kHugePage}));
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  regions_[start] = bytes;
  blocks_[start] = {bytes, true, true};
  free_.emplace(bytes, start);
}

char* BlockPool::take(size_t bytes) noexcept try {
  if (bytes == 0 || bytes > SIZE_MAX / 2) return nullptr;
  bytes = rounded_up(bytes, kGrain);
  const std::lock_guard<std::mutex> lock(mutex_);
  if (free_.empty() || free_.rbegin()->first < bytes) grow(bytes);
  const auto found = free_.lower_bound({bytes, nullptr});
  const auto [room, start] = *found;
  Block& block = blocks_.at(start);
  if (room > bytes) blocks_[start + bytes] = {room - bytes, true, false};
  auto entry = free_.extract(found);
  if (room > bytes) {
    entry.value() = {room - bytes, start + bytes};
    free_.insert(std::move(entry));
  }
  block.bytes = bytes;
  block.is_free = false;
  return start;
} catch (const std::exception&) {
  return nullptr;
}

bool BlockPool::give_back(char* start) noexcept try {
  const std::lock_guard<std::mutex> lock(mutex_);
  auto block = blocks_.find(start);
  if (block == blocks_.end()) return false;
  block->second.is_free = true;
  const auto joins_next = [&](auto first) {
    const auto next = std::next(first);
    if (next == blocks_.end() || next->second.begins_region || !first->second.is_free ||
        !next->second.is_free) {
      return false;
    }
    free_.erase({first->second.bytes, first->first});
    free_.erase({next->second.bytes, next->first});
    first->second.bytes += next->second.bytes;
    blocks_.erase(next);
    return true;
  };
  joins_next(block);
  if (!block->second.begins_region) {
    if (const auto before = std::prev(block); joins_next(before)) block = before;
  }
  free_.emplace(block->second.bytes, block->first);
  return true;
} catch (const std::exception&) {
  return true;  // The block waits for a neighbour to join it.
}

void BlockPool::shrink() noexcept {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (auto region = regions_.begin(); region != regions_.end();) {
    const auto [start, bytes] = *region++;
    if (free_.erase({bytes, start}) == 0) continue;
    blocks_.erase(start);
    regions_.erase(start);
    operator delete(start, std::align_val_t{kHugePage});
  }
}

}  // namespace poolgrad
