#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

namespace shoal::swap {

// A fixed number of equal buffers, aligned for direct I/O.
class BufferPool {
 public:
  // Holds buffers while it lives.
  class Loan {
   public:
    // Waits until it can have them all, so that two borrowers never hold each other up for good.
    Loan(BufferPool& pool, size_t count);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

    std::byte* operator[](size_t index) const { return buffers_[index]; }

   private:
    BufferPool& pool_;
    std::vector<std::byte*> buffers_;
  };

  // `memory` outlives the pool. It needs kAlignment bytes to spare.
  BufferPool(std::span<std::byte> memory, size_t buffer_bytes);

  size_t capacity() const { return capacity_; }

 private:
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::byte*> free_;
  size_t capacity_;
};

}  // namespace shoal::swap
