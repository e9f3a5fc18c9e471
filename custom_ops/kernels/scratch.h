// Scratch buffers that outlive a call, so that the next one allocates nothing.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

namespace poolgrad {

// Holds one buffer for each task that ever ran at the same time, and frees them with the node.
class ScratchPool {
  struct Buffer {
    std::unique_ptr<char[]> storage;
    size_t bytes = 0;
  };

 public:
  class Lease {
   public:
    Lease(ScratchPool& pool, size_t bytes);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Aligned to kScratchAlignment; null if no bytes were asked for.
    void* data() const { return data_; }

   private:
    ScratchPool& pool_;
    std::list<Buffer> held_;  // a list, because moving a node between two lists cannot fail
    void* data_ = nullptr;
  };

 private:
  std::mutex mutex_;
  std::list<Buffer> idle_;
};

}  // namespace poolgrad
