#pragma once

#include <cstdint>

#include "shoal/core/rank_environment.h"

namespace shoal::comm {

// Ranks with different values of this variable share no memory, as if they were on different hosts.
inline constexpr const char* kHostGroup = "SHOAL_HOST_GROUP";

// Returns a value that is equal on ranks that can share memory, which are those in one network namespace of
// one running kernel. Host names cannot tell, because containers share them or make them up.
uint64_t host_identity();

// Returns whether this process was started in a way that lets MPI connect it to the other ranks.
bool has_mpi_launcher();

[[noreturn]] void refuse_several_hosts();

// Finds the local rank and size when the launcher did not set them. All ranks call it, and afterwards
// rank_from_environment() includes the result.
void count_ranks_on_host(const RankInfo& info);

}  // namespace shoal::comm
