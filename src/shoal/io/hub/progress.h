#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace shoal::hub {

// Shows one download's progress on standard error: a bar on a terminal, and an occasional line elsewhere. It
// bypasses the log, because the downloading rank's log may be muted.
class Progress {
 public:
  Progress(std::string label, int64_t done, int64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(int64_t done);

 private:
  using Clock = std::chrono::steady_clock;

  void show(int64_t done);

  std::string label_;
  int64_t done_at_start_;
  int64_t total_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_;
};

}  // namespace shoal::hub
