#include "shoal/frontends/launch/stop.h"

#include "shoal/frontends/launch/report.h"
#include "shoal/frontends/launch/signals.h"

namespace shoal::launch {

// Under the launcher, one Ctrl-C comes twice: from the terminal, and passed on.
void catch_stop_signals() { record_stop_signals(has_launcher() ? OnRepeat::Record : OnRepeat::Die); }

bool stop_requested() { return stop_signal() != 0; }

}  // namespace shoal::launch
