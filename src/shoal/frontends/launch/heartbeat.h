#pragma once

#include <chrono>
#include <string>

#include "shoal/frontends/launch/report.h"

// ssh forwards no signals, and leaves its command running when the connection breaks. The launcher therefore
// keeps writing to the agent's standard input: first a line that describes the job, and then single bytes,
// each 0 or a stop signal's number. The agent kills its ranks when that input closes or falls silent.
namespace shoal::launch {

class HeartbeatSender {
 public:
  explicit HeartbeatSender(const std::string& encoded_job);

  // Returns the descriptor to use as ssh's standard input.
  int child_end() const { return child_end_.get(); }

  // Sends a heartbeat if one is due. Call it often.
  void beat();
  void send_signal(int signal) const;

 private:
  Descriptor own_end_;
  Descriptor child_end_;
  Clock::time_point next_beat_;
};

// The agent's side. It takes over standard input, and gives the ranks /dev/null instead.
class HeartbeatReceiver {
 public:
  HeartbeatReceiver();

  const std::string& encoded_job() const { return encoded_job_; }

  // Reads pending input, recording any stop signal. Returns false if the launcher has gone or is silent.
  bool is_alive(std::chrono::seconds longest_silence);

 private:
  Descriptor input_;
  std::string encoded_job_;
  Clock::time_point last_heard_;
};

}  // namespace shoal::launch
