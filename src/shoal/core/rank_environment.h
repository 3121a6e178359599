#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;  // Among the ranks on this host.
  int local_size = 1;
  // False while nothing has said how many ranks this host has. The local size is then the most that it can
  // be, and the local rank, unless a variable gave it, is the rank.
  bool knows_host = true;
};

// From RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, or else from the variables of an MPI launcher
// or srun; nothing outside a launcher.
std::optional<RankInfo> rank_from_environment();

// Completes what rank_from_environment() returns from now on, once the ranks have met and compared hosts.
void set_place_on_host(int local_rank, int local_size);

// For errors: the variables that made this process a rank, as in "PMI_RANK=3 and PMI_SIZE=4".
std::string describe_rank_variables();

// The names to leave out of the environment of a child that is no rank of this job.
std::vector<std::string> rank_variable_names();

// What the ranks of one job share with no other job: SHOAL_JOB, or else their launcher's name for it.
std::string job_from_environment();

std::string host_name();

// The `text` of the environment variable `name` as a whole number, or an InputError.
int parse_variable(std::string_view name, std::string_view text, int minimum);

}  // namespace shoal
