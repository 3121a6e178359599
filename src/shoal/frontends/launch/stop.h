#pragma once

namespace shoal::launch {

// From now on the first SIGINT, SIGTERM or SIGHUP only sets stop_requested(), so that the program can finish
// a step and save. A second one ends the process at once; under our launcher, the launcher does the counting.
void catch_stop_signals();

// Ranks see a signal at different moments, so they must reduce this flag before they act on it.
bool stop_requested();

}  // namespace shoal::launch
