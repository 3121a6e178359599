#include "shoal/launch/signals.h"

#include <atomic>
#include <chrono>

namespace shoal::launch {
namespace {

using Clock = std::chrono::steady_clock;

// `timeout` and its like signal a process and then its group. An echo that soon is the same request.
constexpr std::chrono::milliseconds kEchoTime(50);

std::atomic<OnRepeat> repeat_action = OnRepeat::Note;
std::atomic<int> first_signal = 0;
std::atomic<Clock::time_point> first_time = Clock::time_point();
std::atomic<bool> repeated = false;

void on_signal(int signal) {
  const Clock::time_point now = Clock::now();
  if (Clock::time_point earlier; first_time.compare_exchange_strong(earlier, now)) {
    first_signal = signal;
  } else if (now - earlier > kEchoTime) {
    repeated = true;
    if (repeat_action == OnRepeat::Die) {
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    }
  }
}

}  // namespace

void note_stop_signals(OnRepeat on_repeat) {
  repeat_action = on_repeat;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : kStopSignals) ::sigaction(signal, &action, nullptr);
}

int stop_signal() { return first_signal; }

bool stop_signal_repeated() { return repeated; }

}  // namespace shoal::launch
