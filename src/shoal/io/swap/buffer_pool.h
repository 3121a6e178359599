#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

namespace shoal::swap {

// A fixed pool of equal-sized host buffers for NVMe offload, aligned for direct I/O.
class BufferPool {
 public:
  // Takes buffers from the pool, and returns them on destruction.
  class Loan {
   public:
    // Waits until all `count` buffers are free, so that two threads cannot deadlock with a few each.
    Loan(BufferPool& pool, size_t count);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    std::byte* operator[](size_t index) const { return buffers_[index]; }

   private:
    BufferPool& pool_;
    std::vector<std::byte*> buffers_;
  };

  // `memory` must outlive the pool, and have kAlignment extra bytes for aligning the first buffer.
  BufferPool(std::span<std::byte> memory, size_t buffer_bytes);

  size_t capacity() const { return capacity_; }

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::byte*> free_;
  size_t capacity_;
};

}  // namespace shoal::swap
