#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/timeouts.h"

namespace shoal::comm {

// Returns this process's global and local rank. If the launcher set no local size, the first call waits for
// all ranks in order to count those on this host. Call it before choosing a device or a thread count.
RankInfo find_rank_info();

// Returns the group of all ranks once every rank has called it, or single_rank() outside a launcher. CPU
// ranks use shared memory within a host and MPI between hosts. GPUs use their vendor's collectives if it has
// any, and otherwise copy through host memory.
std::shared_ptr<Communicator> join_world();

// Connects the `size` processes or threads on this host that pass the same `job`.
std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size,
                                               const Timeouts& timeouts = {});

// Lists each transport for `shoal report`, with where it is usable or why it is not.
std::vector<std::pair<std::string, std::string>> describe_transports();

}  // namespace shoal::comm
