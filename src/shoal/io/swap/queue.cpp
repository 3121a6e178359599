#include "shoal/io/swap/queue.h"

#include <algorithm>
#include <utility>

#include "shoal/core/parallel.h"

namespace shoal::swap {

Queue::Queue(int depth, int64_t block_bytes) : block_bytes_(block_bytes) {
  threads_.reserve(depth);
  for (int i = 0; i < depth; ++i) threads_.emplace_back([this] { serve(); });
}

Queue::~Queue() {
  const std::scoped_lock lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

std::future<void> Queue::start(Direction direction, const SwapFile& file, int64_t offset,
                               std::span<std::byte> memory) {
  const int64_t bytes = std::ssize(memory);
  const auto transfer = std::make_shared<Transfer>(Transfer{direction, &file, ceil_div(bytes, block_bytes_)});
  std::future<void> done = transfer->done.get_future();
  if (bytes == 0) transfer->done.set_value();
  const std::scoped_lock lock(mutex_);
  for (int64_t at = 0; at < bytes; at += block_bytes_) {
    waiting_.push_back({transfer, offset + at, memory.subspan(at, std::min(block_bytes_, bytes - at))});
    changed_.notify_one();
  }
  (direction == Direction::Read ? traffic_.read_bytes : traffic_.written_bytes) += bytes;
  return done;
}

Traffic Queue::take_traffic() {
  const std::scoped_lock lock(mutex_);
  count_busy_time();
  return std::exchange(traffic_, {});
}

void Queue::count_busy_time() {
  const auto now = std::chrono::steady_clock::now();
  if (under_way_ > 0) traffic_.seconds += std::chrono::duration<double>(now - counted_until_).count();
  counted_until_ = now;
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !waiting_.empty(); });
    if (closing_) return;
    const Block block = std::move(waiting_.front());
    waiting_.pop_front();
    count_busy_time();
    ++under_way_;
    lock.unlock();

    Transfer& transfer = *block.transfer;
    std::exception_ptr failure;
    try {
      transfer.direction == Direction::Read ? transfer.file->read(block.offset, block.memory)
                                            : transfer.file->write(block.offset, block.memory);
    } catch (...) {
      failure = std::current_exception();
    }

    lock.lock();
    count_busy_time();
    --under_way_;
    if (failure) transfer.failure = failure;
    // Even a failed transfer waits for its last block, since other threads may still be using the memory.
    if (--transfer.blocks_left > 0) continue;
    transfer.failure ? transfer.done.set_exception(transfer.failure) : transfer.done.set_value();
  }
}

}  // namespace shoal::swap
