#pragma once

#include <memory>
#include <string>

#include "shoal/comm/communicator.h"

namespace shoal::comm {

// All ranks of this job, as the environment describes them, or single_rank() outside a launcher. Waits until
// every rank has called it.
std::shared_ptr<Communicator> join_world();

// Connects the `size` callers on this host that give the same `job`, be they processes or threads.
std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size);

}  // namespace shoal::comm
