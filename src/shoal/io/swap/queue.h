#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "shoal/io/swap/swap_file.h"

namespace shoal::swap {

struct Traffic {
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  double seconds = 0;  // The time during which at least one request was running.
};

// Asynchronous I/O on swap files, like DeepSpeed's aio handle. A transfer is cut into blocks, which `depth`
// threads read or write. Threads cost little at a megabyte per block, and containers often forbid io_uring.
class Queue {
 public:
  enum class Direction { Read, Write };

  Queue(int depth, int64_t block_bytes);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  // The file and the memory must stay alive until the future is ready. The future rethrows any I/O error.
  std::future<void> start(Direction direction, const SwapFile& file, int64_t offset,
                          std::span<std::byte> memory);

  // The traffic since the previous call.
  Traffic take_traffic();

 private:
  struct Transfer {
    Direction direction;
    const SwapFile* file;
    int64_t blocks_left;
    std::exception_ptr failure;
    std::promise<void> done;
  };

  struct Block {
    std::shared_ptr<Transfer> transfer;
    int64_t offset;
    std::span<std::byte> memory;
  };

  void serve();
  void count_busy_time();

  int64_t block_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Block> waiting_;
  int under_way_ = 0;
  bool closing_ = false;
  Traffic traffic_;
  std::chrono::steady_clock::time_point counted_until_;
  std::vector<std::jthread> threads_;  // Declared last, so that they are joined first.
};

}  // namespace shoal::swap
