#include "shoal/base/rank_environment.h"

#include <charconv>

#include "shoal/base/error.h"
#include "shoal/base/strings.h"

namespace shoal {
namespace {

// A value with the variable that it came from, for errors.
struct Number {
  const char* name;
  std::optional<int> value;
};

Number number(const char* name, int minimum) {
  const std::optional<std::string> text = environment(name);
  return {name, text ? std::optional(parse_variable(name, *text, minimum)) : std::nullopt};
}

std::optional<RankInfo> checked(const Number& rank, const Number& size, const Number& local_rank,
                                const Number& local_size) {
  if (!rank.value && !size.value) return std::nullopt;
  require(rank.value && size.value, "only ", rank.value ? rank.name : size.name,
          " is set in the environment; set both ", rank.name, " and ", size.name, ", or neither");
  const RankInfo info{.rank = *rank.value,
                      .world_size = *size.value,
                      .local_rank = local_rank.value.value_or(*rank.value),
                      .local_size = local_size.value.value_or(*size.value)};
  require(info.rank < info.world_size, rank.name, "=", info.rank, " must be below ", size.name, "=",
          info.world_size);
  require(info.local_size <= info.world_size, local_size.name, "=", info.local_size, " must not exceed ",
          size.name, "=", info.world_size);
  require(info.local_rank < info.local_size, local_rank.name, "=", info.local_rank, " must be below the ",
          info.local_size, " ranks of this host");
  return info;
}

// DeepSpeed's launcher has its own name for the last.
std::optional<RankInfo> from_torch_variables() {
  if (!environment("RANK") && !environment("WORLD_SIZE")) return std::nullopt;
  return checked(number("RANK", 0), number("WORLD_SIZE", 1), number("LOCAL_RANK", 0),
                 number(environment("LOCAL_WORLD_SIZE") ? "LOCAL_WORLD_SIZE" : "LOCAL_SIZE", 1));
}

std::optional<RankInfo> from_mpirun() {
  return checked(number("OMPI_COMM_WORLD_RANK", 0), number("OMPI_COMM_WORLD_SIZE", 1),
                 number("OMPI_COMM_WORLD_LOCAL_RANK", 0), number("OMPI_COMM_WORLD_LOCAL_SIZE", 1));
}

// Slurm lists the counts of all nodes, as in "4(x2),3".
Number slurm_tasks_on_this_node() {
  int nodes_before = number("SLURM_NODEID", 0).value.value_or(0);
  Number count{.name = "SLURM_STEP_TASKS_PER_NODE"};
  const std::string text = environment(count.name).value_or("");
  std::istringstream runs(text);
  for (std::string run; std::getline(runs, run, ',');) {
    const size_t times = run.find("(x");
    count.value = parse_variable(count.name, run.substr(0, times), 1);
    nodes_before -= times == std::string::npos
                        ? 1
                        : parse_variable(count.name, run.substr(times + 2, run.size() - times - 3), 1);
    if (nodes_before < 0) return count;
  }
  reject(count.name, " is \"", text, "\", which has no count for the node that SLURM_NODEID names");
}

// A batch script and the shell of `srun --pty` have SLURM_PROCID too, but no ranks run beside them.
std::optional<RankInfo> from_srun() {
  if (!environment("SLURM_STEP_NUM_TASKS") || environment("SLURM_PTY_PORT")) return std::nullopt;
  return checked(number("SLURM_PROCID", 0), number("SLURM_STEP_NUM_TASKS", 1), number("SLURM_LOCALID", 0),
                 slurm_tasks_on_this_node());
}

std::optional<std::string> pair_of(const char* first, const char* second) {
  if (!environment(first) || !environment(second)) return std::nullopt;
  return concat(*environment(first), ":", *environment(second));
}

}  // namespace

std::optional<RankInfo> rank_from_environment() {
  // Innermost first: srun may start mpirun's daemons, and either may start torchrun.
  if (const std::optional<RankInfo> info = from_torch_variables()) return info;
  std::optional<RankInfo> info = from_mpirun();
  if (!info) info = from_srun();
  // A lone task is free to start ranks of its own.
  return info && info->world_size > 1 ? info : std::nullopt;
}

std::string job_from_environment() {
  const std::optional<std::string> master = pair_of("MASTER_ADDR", "MASTER_PORT");
  // Under mpirun or srun alone, MASTER_PORT is only inherited, and other jobs may have the same.
  for (const std::optional<std::string>& job :
       {environment("SHOAL_JOB"), environment("RANK") ? master : std::nullopt, environment("PMIX_NAMESPACE"),
        pair_of("SLURM_JOB_ID", "SLURM_STEP_ID"), master}) {
    if (job) return *job;
  }
  reject("the ranks cannot find each other; give them all one SHOAL_JOB, or MASTER_ADDR and MASTER_PORT");
}

int parse_variable(std::string_view name, std::string_view text, int minimum) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  require(error == std::errc() && end == text.end() && value >= minimum, "the environment variable ", name,
          " is \"", text, "\"; it must be a whole number of at least ", minimum);
  return value;
}

}  // namespace shoal
