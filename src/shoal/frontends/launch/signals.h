#pragma once

#include <csignal>
#include <span>
#include <string>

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

// The first one caught, or 0.
int stop_signal();

// The terminal sends its signals to the whole process group.
bool stop_signal_came_from_terminal();

// It came as kRelayedStop, and so from our own launcher.
bool stop_signal_was_relayed();

bool stop_signal_repeated();

}  // namespace shoal::launch
