#pragma once

#include <chrono>
#include <string>

#include "shoal/frontends/launch/report.h"

// ssh passes on no signals, and leaves its command running when the connection breaks. So the launcher keeps
// writing to the agent's standard input: one line that describes the job, and then a byte at a time, which is
// 0 or a stop signal. The agent ends its ranks when that input ends or falls silent.
namespace shoal::launch {

class HeartbeatSender {
 public:
  explicit HeartbeatSender(const std::string& encoded_job);

  // For ssh's standard input.
  int child_end() const { return child_end_.get(); }

  // Call it often.
  void beat();
  void send_signal(int signal) const;

 private:
  Descriptor own_end_;
  Descriptor child_end_;
  Clock::time_point next_beat_;
};

// The agent's end. It takes over standard input, and leaves the ranks an empty one.
class HeartbeatReceiver {
 public:
  HeartbeatReceiver();

  const std::string& encoded_job() const { return encoded_job_; }

  // StopState a stop signal if one has come.
  bool is_alive(std::chrono::seconds longest_silence);

 private:
  Descriptor input_;
  std::string encoded_job_;
  Clock::time_point last_heard_;
};

}  // namespace shoal::launch
