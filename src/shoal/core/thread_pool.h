#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace shoal {

// Background threads that take tasks in order. Tasks must not throw. The destructor waits for those that are
// running, and drops the rest.
class ThreadPool {
 public:
  explicit ThreadPool(int count) {
    while (std::ssize(threads_) < count) {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  void post(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    ++unfinished_;
    tasks_.push_back(std::move(task));
    lock.unlock();
    has_tasks_.notify_one();
  }

  int64_t unfinished() const { return unfinished_; }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (has_tasks_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      --unfinished_;
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any has_tasks_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<int64_t> unfinished_ = 0;
  std::vector<std::jthread> threads_;  // Declared last, so that the threads are joined first.
};

}  // namespace shoal
