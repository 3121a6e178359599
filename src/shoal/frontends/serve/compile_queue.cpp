#include "shoal/frontends/serve/compile_queue.h"

#include <array>

namespace shoal::serve {
namespace {

constexpr std::array kTurns = {std::chrono::milliseconds(50), std::chrono::milliseconds(2000)};

// A parsed body takes many times its size in memory.
constexpr int64_t kMaxWaitingBytes = 32 << 20;

}  // namespace

void CompileQueue::post(Task task, std::shared_ptr<ResponseWriter> client, int64_t sequences, int64_t bytes) {
  auto entry = std::make_shared<Entry>(Entry{std::move(task), std::move(client), sequences, bytes});
  const bool has_many = (sequences_ += sequences) > max_sequences_;
  if (bytes_.fetch_add(bytes) > kMaxWaitingBytes || has_many) {
    release(*entry);
    throw ApiError(429, "too many requests are waiting for their formats to be compiled; try again soon");
  }
  schedule(std::move(entry), 0);
}

void CompileQueue::release(const Entry& entry) {
  sequences_ -= entry.sequences;
  bytes_ -= entry.bytes;
}

void CompileQueue::schedule(std::shared_ptr<Entry> entry, size_t level) {
  std::array{&quick_, &middling_, &slow_}[level]->post([this, entry = std::move(entry), level] {
    const Clock::time_point end =
        level < kTurns.size() ? Clock::now() + kTurns[level] : Clock::time_point::max();
    const auto is_unwanted = [&] { return is_closing_ || entry->client->is_abandoned(); };
    const std::function<void()> poll = [&] {
      if (is_unwanted() || Clock::now() > end) throw Interrupted();
    };
    try {
      poll();
      entry->task(poll);
    } catch (const Interrupted&) {
      if (!is_unwanted()) return schedule(entry, level + 1);
    }
    release(*entry);
  });
}

}  // namespace shoal::serve
