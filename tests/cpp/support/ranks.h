#pragma once

#include <unistd.h>

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shoal/backend/comm/world.h"
#include "shoal/core/error.h"

namespace shoal::testing {

inline std::string unique_job() {
  static std::atomic<int> jobs = 0;
  return concat("test-", ::getpid(), "-", jobs++);
}

// Runs `body` on `count` threads that are connected through shared memory, as processes would be. Rethrows
// the first failure, and a PeerLost only if there was no other.
inline void run_ranks(int count, const std::function<void(std::shared_ptr<comm::Communicator>)>& body) {
  const std::string job = unique_job();
  std::mutex mutex;
  std::exception_ptr failure;
  std::exception_ptr lost_peer;
  const auto keep_first = [&](std::exception_ptr& kept) {
    const std::scoped_lock lock(mutex);
    if (!kept) kept = std::current_exception();
  };
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        body(comm::join_local_ranks(job, rank, count));
      } catch (const PeerLost&) {
        keep_first(lost_peer);
      } catch (...) {
        keep_first(failure);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
  if (lost_peer) std::rethrow_exception(lost_peer);
}

}  // namespace shoal::testing
