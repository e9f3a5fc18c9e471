// Memory for tensors, in regions of its own, where no small allocation can split a free block.
#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>

namespace poolgrad {

class BlockPool {
 public:
  // A new region has at most so many bytes, unless one block needs more.
  explicit BlockPool(size_t largest_spare) : largest_spare_(largest_spare) {}

  // The smallest block that is large enough, or null.
  char* take(size_t bytes) noexcept;
  // False if it is not one of this pool's.
  bool give_back(char* start) noexcept;
  // Frees each region of which nothing is in use.
  void shrink() noexcept;

 private:
  struct Block {
    size_t bytes;
    bool is_free, begins_region;
  };

  void grow(size_t bytes);

  const size_t largest_spare_;
  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::set<std::pair<size_t, char*>> free_;
  std::map<char*, size_t> regions_;
};

}  // namespace poolgrad
