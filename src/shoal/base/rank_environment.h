#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shoal {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
};

// From RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, or else from the variables of mpirun or srun;
// nothing outside a launcher. Without the local two, all ranks are taken to be on this host.
std::optional<RankInfo> rank_from_environment();

// What the ranks of one job share with no other job: SHOAL_JOB, or else their launcher's name for it.
std::string job_from_environment();

// The `text` of the environment variable `name` as a whole number, or an InputError.
int parse_variable(std::string_view name, std::string_view text, int minimum);

}  // namespace shoal
