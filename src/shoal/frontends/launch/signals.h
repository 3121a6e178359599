#pragma once

#include <atomic>
#include <csignal>
#include <span>
#include <string>

#include "shoal/frontends/launch/report.h"

namespace shoal::launch {

// Returns SIGINT, SIGTERM and SIGHUP, without the last if it was ignored at startup, as under nohup.
std::span<const int> stop_signals();

// A write raises these when its pipe has no reader, or its file has reached the size limit.
inline constexpr int kWriteSignals[] = {SIGPIPE, SIGXFSZ};

// Makes such a write fail with an error, so that losing the log cannot kill the process.
void ignore_write_signals();

// mpirun and srun kill the job on a stop signal, but forward this one, which an agent treats as SIGTERM.
inline constexpr int kRelayedStop = SIGUSR2;

// Returns the exit code that shells report for a process that a signal ended.
constexpr int exit_code_for(int signal) { return 128 + signal; }

// Returns text such as "signal 9 (Killed)".
std::string signal_name(int signal);

enum class OnRepeat { Record, Die };

// Install handlers for the stop signals and for kRelayedStop. SIGHUP does not count toward a repeat.
void record_stop_signals(OnRepeat on_repeat);
void record_relayed_stops();

// Moves the StopState to shared memory, so that this process and its forks see each other's signals.
void share_stop_signals();

// Records a stop request that did not arrive as a signal. It never counts as a repeat.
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

// Makes the first stop signal only set stop_requested(), so that the program can finish a step and save. A
// second one kills the process, except under Shoal's launcher, which counts the signals itself.
void catch_stop_signals();

// Ranks see a signal at different moments, so they must all-reduce this flag before they act on it.
inline bool stop_requested() { return stop_signal() != 0; }

}  // namespace shoal::launch
