#pragma once

#include <cstdint>

#include "shoal/core/rank_environment.h"

namespace shoal::comm {

// Ranks that differ in it share no memory, as if they were on different hosts.
inline constexpr const char* kHostGroup = "SHOAL_HOST_GROUP";

// Equal for the ranks that can share memory: those in one network namespace of one running kernel. Host names
// do not tell, since containers share them or make them up.
uint64_t host_identity();

// Whether a launcher has started this process so that MPI can connect it to the other ranks.
bool has_mpi_launcher();

[[noreturn]] void refuse_several_hosts();

// For a rank whose launcher gave no local size. All ranks call it, and then rank_from_environment() knows the
// host.
void count_ranks_on_host(const RankInfo& info);

}  // namespace shoal::comm
