#pragma once

#include <atomic>
#include <csignal>
#include <span>
#include <string>

#include "shoal/frontends/launch/report.h"

namespace shoal::launch {

// SIGINT, SIGTERM and SIGHUP. The last is left out if this program started with it ignored, as under nohup.
std::span<const int> stop_signals();

// A write raises these when its pipe has no reader, or its file has reached the size limit.
inline constexpr int kWriteSignals[] = {SIGPIPE, SIGXFSZ};

// From now on such a write only fails, so that a lost log cannot end the process.
void ignore_write_signals();

// mpirun and srun answer a stop signal by killing the job, but pass this one on. An agent takes it for
// SIGTERM.
inline constexpr int kRelayedStop = SIGUSR2;

// As shells report a process that a signal ended.
constexpr int exit_code_for(int signal) { return 128 + signal; }

// "signal 9 (Killed)".
std::string signal_name(int signal);

enum class OnRepeat { Record, Die };

// Catches the stop signals from now on. SIGHUP is never a repeat, nor is the signal after it.
void record_stop_signals(OnRepeat on_repeat);
void record_relayed_stops();

// From now on, this process and its forks see what any of them state.
void share_stop_signals();

// For a request that came by another road. It never counts as a repeat.
void record_stop(int signal);

// What the signal handlers have recorded.
struct StopState {
  std::atomic<int> first_signal = 0;
  std::atomic<Clock::time_point> first_time = Clock::time_point();
  std::atomic<bool> from_terminal = false;  // Then the whole process group has received it.
  std::atomic<bool> repeated = false;
  std::atomic<bool> relayed = false;  // It arrived as kRelayedStop, and therefore from Shoal's launcher.
};

const StopState& stop_state();

// Returns the first stop signal that was caught, or 0.
inline int stop_signal() { return stop_state().first_signal; }

// From now on the first SIGINT, SIGTERM or SIGHUP only sets stop_requested(), so that the program can finish
// a step and save. A second one ends the process at once; under our launcher, the launcher does the counting.
void catch_stop_signals();

// Ranks see a signal at different moments, so they must reduce this flag before they act on it.
inline bool stop_requested() { return stop_signal() != 0; }

}  // namespace shoal::launch
