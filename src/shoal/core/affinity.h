#pragma once

#include <sys/types.h>

#include <span>
#include <vector>

namespace shoal {

// Returns the logical CPUs that a thread may run on, or none if it does not exist. 0 is the calling thread.
std::vector<int> cores_of(pid_t thread);

// Sorts logical CPUs so that the hyperthreads of each physical core are adjacent.
std::vector<int> with_siblings_together(std::vector<int> cores);

// Sets the CPU affinity, which new threads inherit. A refusal throws nothing; the first returns false.
bool bind_this_thread(std::span<const int> cores);
void bind_all_threads(std::span<const int> cores);

}  // namespace shoal
