#pragma once

#include <sys/types.h>

#include <span>
#include <vector>

namespace shoal {

// The logical cores that a thread may run on: 0 is the calling one. None for one that cannot be asked.
std::vector<int> cores_of(pid_t thread);

// In an order that keeps those of one physical core together.
std::vector<int> with_siblings_together(std::vector<int> cores);

// A thread that is started later inherits its parent's cores. Binding is a hint, so a refusal is no error.
bool bind_this_thread(std::span<const int> cores);
void bind_all_threads(std::span<const int> cores);

}  // namespace shoal
