#include "shoal/io/swap/buffer_pool.h"

#include <memory>

#include "shoal/core/error.h"
#include "shoal/io/swap/swap_file.h"

namespace shoal::swap {

BufferPool::BufferPool(std::span<std::byte> memory, size_t buffer_bytes) {
  void* start = memory.data();
  size_t room = memory.size();
  std::align(kAlignment, buffer_bytes, start, room);
  capacity_ = room / buffer_bytes;
  free_.reserve(capacity_);
  for (size_t i = 0; i < capacity_; ++i) free_.push_back(static_cast<std::byte*>(start) + i * buffer_bytes);
}

BufferPool::Loan::Loan(BufferPool& pool, size_t count) : pool_(pool) {
  ensure(count <= pool.capacity_, "a transfer needs ", count, " swap buffers, and there are ",
         pool.capacity_);
  std::unique_lock lock(pool.mutex_);
  pool.returned_.wait(lock, [&] { return pool.free_.size() >= count; });
  buffers_.assign(pool.free_.end() - static_cast<std::ptrdiff_t>(count), pool.free_.end());
  pool.free_.resize(pool.free_.size() - count);
}

BufferPool::Loan::~Loan() {
  const std::scoped_lock lock(pool_.mutex_);
  pool_.free_.insert(pool_.free_.end(), buffers_.begin(), buffers_.end());
  pool_.returned_.notify_all();
}

}  // namespace shoal::swap
