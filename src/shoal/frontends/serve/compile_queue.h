#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "shoal/core/thread_pool.h"
#include "shoal/frontends/serve/job.h"

namespace shoal::serve {

// Compiles requests' grammars on threads of its own, so that other requests never wait for one. Nobody can
// tell beforehand how long a grammar takes. So each gets a short turn, and one that needs more starts again
// in a queue with longer turns, where it cannot hold up those that are cached or small.
class CompileQueue {
 public:
  // Does all of a request's remaining work, and must not throw anything but what `poll` throws.
  using Task = std::function<void(const std::function<void()>& poll)>;

  // What `poll` throws when the turn is over, or when nobody waits for the result. It is no std::exception,
  // so that it passes the task's handlers.
  struct Interrupted {};

  explicit CompileQueue(int64_t max_sequences) : max_sequences_(max_sequences) {}
  CompileQueue(const CompileQueue&) = delete;
  CompileQueue& operator=(const CompileQueue&) = delete;
  ~CompileQueue() { is_closing_ = true; }

  // `sequences` and `bytes` measure the request and its body. Throws an ApiError if too much is waiting.
  void post(Task task, std::shared_ptr<ResponseWriter> client, int64_t sequences, int64_t bytes);

  bool is_busy() const { return sequences_ > 0; }

 private:
  struct Entry {
    Task task;
    std::shared_ptr<ResponseWriter> client;
    int64_t sequences, bytes;
  };

  void schedule(std::shared_ptr<Entry> entry, size_t level);
  void release(const Entry& entry);

  int64_t max_sequences_;
  std::atomic<int64_t> sequences_ = 0, bytes_ = 0;
  std::atomic<bool> is_closing_ = false;
  // Each posts to the one before it, which must therefore outlive it.
  ThreadPool slow_{1}, middling_{1}, quick_{1};
};

}  // namespace shoal::serve
