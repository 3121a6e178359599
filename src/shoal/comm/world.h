#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "shoal/comm/communicator.h"

namespace shoal::comm {

inline constexpr std::chrono::seconds kDefaultJoinTimeout(300);

// All ranks of this job, as the environment describes them, or single_rank() outside a launcher. Waits until
// every rank has called it, for at most SHOAL_JOIN_TIMEOUT seconds.
std::shared_ptr<Communicator> join_world();

// Connects the `size` callers on this host that give the same `job`, be they processes or threads.
std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size,
                                               std::chrono::seconds timeout = kDefaultJoinTimeout);

}  // namespace shoal::comm
