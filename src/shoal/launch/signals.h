#pragma once

#include <csignal>

namespace shoal::launch {

inline constexpr int kStopSignals[] = {SIGINT, SIGTERM};

// As shells report a process that a signal ended.
constexpr int exit_code_for(int signal) { return 128 + signal; }

enum class OnRepeat { Note, Die };

// Catches the stop signals from now on.
void note_stop_signals(OnRepeat on_repeat);

// The first one caught, or 0.
int stop_signal();

bool stop_signal_repeated();

}  // namespace shoal::launch
