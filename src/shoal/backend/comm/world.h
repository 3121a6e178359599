#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/timeouts.h"

namespace shoal::comm {

// This process's place in its job. If the launcher gave no local size, the first call waits for all ranks and
// counts those on this host. Call it before choosing a device or sharing out cores.
RankInfo find_rank_info();

// All ranks of this job, as the environment describes them, or single_rank() outside a launcher. Waits until
// every rank has called it. Ranks on one host share memory, and hosts reach each other through MPI. GPUs use
// their vendor's collectives if it has any, and else go by way of the host.
std::shared_ptr<Communicator> join_world();

// Connects the `size` callers on this host that give the same `job`, be they processes or threads.
std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size,
                                               const Timeouts& timeouts = {});

// For `shoal report`: each transport's name, and where it is usable or why it is not.
std::vector<std::pair<std::string, std::string>> describe_transports();

}  // namespace shoal::comm
