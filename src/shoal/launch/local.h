#pragma once

#include <string>
#include <vector>

namespace shoal::launch {

// Starts this program again as `count` processes with the arguments `argv` (argv[0] included), in which
// rank_from_environment() is set, and waits for them. If one fails, the rest are ended, the first real error
// is printed once, and its exit code is returned. SIGINT or SIGTERM asks the ranks to stop (see stop.h); a
// second one kills them. The ranks never outlive the launcher. Call it before starting any thread.
int run_local_ranks(int count, const std::vector<std::string>& argv);

}  // namespace shoal::launch
