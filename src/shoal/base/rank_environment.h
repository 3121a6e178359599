#pragma once

#include <optional>
#include <string>

namespace shoal {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
};

// From RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE; nothing outside a launcher. Without the last two,
// all ranks are taken to be on this host.
std::optional<RankInfo> rank_from_environment();

// What the ranks of one job share with no other job: SHOAL_JOB, or else MASTER_ADDR and MASTER_PORT.
std::string job_from_environment();

}  // namespace shoal
