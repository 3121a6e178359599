#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int local_size = 1;
  // This is false until the number of ranks on this host is known. Until then local_size is world_size, and
  // local_rank is `rank` unless a variable gave it.
  bool knows_host = true;
};

// Reads torchrun's variables, or else those of an MPI launcher or srun. Returns nothing outside a launcher.
std::optional<RankInfo> rank_from_environment();

// Supplies the local rank and size, once the ranks have compared hosts, if the launcher did not set them.
void set_place_on_host(int local_rank, int local_size);

// Describes the variables that made this process a rank, for errors: "PMI_RANK=3 and PMI_SIZE=4".
std::string describe_rank_variables();

// Lists the variables to remove from the environment of a child process that is not a rank of this job.
std::vector<std::string> rank_variable_names();

// Returns a name that is unique to this job and equal on all ranks: SHOAL_JOB, or else the launcher's.
std::string job_from_environment();

std::string host_name();

// Parses `text`, the value of the environment variable `name`, as an integer, or throws an InputError.
int parse_variable(std::string_view name, std::string_view text, int minimum);

}  // namespace shoal
