// The memory of all trainers' activations. Unlike onnxruntime's own arena it wastes no part of a block,
// and asks for huge pages, which make a large net's step about a tenth faster.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "host/ort.h"

namespace poolgrad::trainer {

class Arena : public OrtAllocator {
 public:
  explicit Arena(const OrtApi& api);

  const OrtMemoryInfo* memory() const { return memory_; }
  // Gives back to the system each region of which nothing is in use.
  void shrink() noexcept;

 private:
  struct Block {
    size_t bytes;
    bool is_free, begins_region;
  };

  char* take(size_t bytes) noexcept;
  bool give_back(char* start) noexcept;
  void grow(size_t bytes);

  OrtMemoryInfo* memory_ = nullptr;
  OrtAllocator* fallback_ = nullptr;
  std::mutex mutex_;
  std::map<char*, Block> blocks_;
  std::set<std::pair<size_t, char*>> free_;
  std::map<char*, size_t> regions_;
};

}  // namespace poolgrad::trainer
