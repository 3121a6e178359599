#include "shoal/core/rank_environment.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "shoal/core/error.h"
#include "shoal/core/strings.h"

namespace shoal {
namespace {

// The names of one launcher's variables. The local rank and size may each have two names.
struct Launcher {
  const char* rank;
  const char* size;
  std::array<const char*, 2> local_rank;
  std::array<const char*, 2> local_size;
};

constexpr const char* kSlurmCounts = "SLURM_STEP_TASKS_PER_NODE";

// Launchers can nest, so the innermost is first: srun may start MPI's daemons, and either may start torchrun.
constexpr Launcher kLaunchers[] = {
    {"RANK", "WORLD_SIZE", {"LOCAL_RANK"}, {"LOCAL_WORLD_SIZE", "LOCAL_SIZE"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     {"OMPI_COMM_WORLD_LOCAL_RANK"},
     {"OMPI_COMM_WORLD_LOCAL_SIZE"}},
    {"MV2_COMM_WORLD_RANK",
     "MV2_COMM_WORLD_SIZE",
     {"MV2_COMM_WORLD_LOCAL_RANK"},
     {"MV2_COMM_WORLD_LOCAL_SIZE"}},
    {"PMI_RANK", "PMI_SIZE", {"MPI_LOCALRANKID", "PMI_LOCAL_RANK"}, {"MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", {"SLURM_LOCALID"}, {kSlurmCounts}}};

// Some launchers set a rank but no world size. A value above the one given here means that other ranks exist.
constexpr std::pair<const char*, int> kSignsOfOtherRanks[] = {
    {"PMI_ID", 0}, {"PMIX_RANK", 0}, {"PALS_RANKID", 0}, {"MPI_LOCALRANKID", 0}, {"MPI_LOCALNRANKS", 1}};

// The arguments of set_place_on_host(). The size is zero until it is called.
std::atomic<int> counted_rank = 0;
std::atomic<int> counted_size = 0;

// A value, with the name of its variable for error messages.
struct Number {
  const char* name;
  std::optional<int> value;
};

Number number(const char* name, int minimum) {
  const std::optional<std::string> text = environment(name);
  return {name, text ? std::optional(parse_variable(name, *text, minimum)) : std::nullopt};
}

Number either_number(const std::array<const char*, 2>& names, int minimum) {
  return number(names[1] == nullptr || environment(names[0]) ? names[0] : names[1], minimum);
}

// Slurm lists the counts of all nodes, as in "4(x2),3".
Number slurm_tasks_on_this_node() {
  int nodes_before = number("SLURM_NODEID", 0).value.value_or(0);
  Number count{.name = kSlurmCounts};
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

bool is_srun(const Launcher& launcher) { return launcher.local_size[0] == kSlurmCounts; }

// An sbatch script has SLURM_PROCID, and the shell of `srun --pty` may also have PMI_RANK, although neither
// is a rank. An MPI launcher that was started from that shell is recognized by its local variables.
bool started_this_process(const Launcher& launcher) {
  const bool is_in_shell = environment("SLURM_PTY_PORT").has_value();
  if (is_srun(launcher)) return environment(launcher.size) && !is_in_shell;
  if (is_in_shell && launcher.rank == std::string_view("PMI_RANK") && !environment("MPI_LOCALNRANKS")) {
    return false;
  }
  return environment(launcher.rank) || environment(launcher.size);
}

const Launcher* innermost_launcher() {
  const Launcher* found = std::ranges::find_if(kLaunchers, started_this_process);
  return found == std::end(kLaunchers) ? nullptr : found;
}

// A script that copies mpirun's or srun's numbers to RANK and WORLD_SIZE often omits the local ones, so outer
// launchers with the same rank and size are consulted too.
std::pair<Number, Number> local_rank_and_size(const Launcher* innermost) {
  Number local_rank = either_number(innermost->local_rank, 0);
  for (const Launcher& launcher : std::span(innermost, std::end(kLaunchers))) {
    if (!started_this_process(launcher) || environment(launcher.rank) != environment(innermost->rank) ||
        environment(launcher.size) != environment(innermost->size)) {
      continue;
    }
    if (!local_rank.value) local_rank = either_number(launcher.local_rank, 0);
    const Number size =
        is_srun(launcher) ? slurm_tasks_on_this_node() : either_number(launcher.local_size, 1);
    if (size.value) return {local_rank, size};
  }
  return {local_rank, {innermost->local_size[0]}};
}

RankInfo read_rank_info(const Launcher* launcher) {
  const Number rank = number(launcher->rank, 0);
  const Number size = number(launcher->size, 1);
  require(rank.value && size.value, "only ", rank.value ? rank.name : size.name,
          " is set in the environment; set both ", rank.name, " and ", size.name, ", or neither");
  require(*rank.value < *size.value, rank.name, "=", *rank.value, " must be below ", size.name, "=",
          *size.value);
  auto [local_rank, local_size] = local_rank_and_size(launcher);
  if (!local_size.value && counted_size > 0) {
    return {*rank.value, *size.value, local_rank.value.value_or(counted_rank), counted_size};
  }
  const RankInfo info{.rank = *rank.value,
                      .world_size = *size.value,
                      .local_rank = local_rank.value.value_or(*rank.value),
                      .local_size = local_size.value.value_or(*size.value),
                      .knows_host = local_size.value || *size.value == 1};
  require(info.local_size <= info.world_size, local_size.name, "=", info.local_size, " must not exceed ",
          size.name, "=", info.world_size);
  require(info.local_rank < info.local_size, local_rank.name, "=", info.local_rank, " must be below the ",
          info.local_size, " ranks of this host");
  return info;
}

void refuse_ranks_without_a_count() {
  for (const auto& [name, alone] : kSignsOfOtherRanks) {
    const int value = number(name, 0).value.value_or(alone);
    require(
        value <= alone, name, "=", value,
        " says that this process is one of several ranks, but their launcher gives no count; set RANK and "
        "WORLD_SIZE for each rank, or unset ",
        name, " to run alone");
  }
}

// The launcher of MPICH and Intel MPI does not name the job. One of its processes is the peer of every local
// rank's PMI socket, so that process's id serves as the name.
std::optional<std::string> pmi_server() {
  if (!environment("MPI_LOCALNRANKS")) return std::nullopt;
  const std::optional<int> socket = number("PMI_FD", 0).value;
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (!socket || ::getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.pid == 0) {
    return std::nullopt;
  }
  return concat("pmi:", peer.pid);
}

std::optional<std::string> pair_of(const char* first, const char* second) {
  if (!environment(first) || !environment(second)) return std::nullopt;
  return concat(*environment(first), ":", *environment(second));
}

}  // namespace

std::optional<RankInfo> rank_from_environment() {
  const Launcher* launcher = innermost_launcher();
  if (launcher == nullptr) {
    refuse_ranks_without_a_count();
    return std::nullopt;
  }
  const RankInfo info = read_rank_info(launcher);
  // A single task of mpirun or srun does not count as a rank, so that it can start ranks of its own.
  return info.world_size > 1 || launcher == kLaunchers ? std::optional(info) : std::nullopt;
}

void set_place_on_host(int local_rank, int local_size) {
  counted_rank = local_rank;
  counted_size = local_size;
}

std::string describe_rank_variables() {
  const Launcher* launcher = innermost_launcher();
  if (launcher == nullptr) return "no launcher's variables";
  return concat(launcher->rank, "=", environment(launcher->rank).value_or(""), " and ", launcher->size, "=",
                environment(launcher->size).value_or(""));
}

std::vector<std::string> rank_variable_names() {
  std::vector<std::string> names;
  for (const Launcher& launcher : kLaunchers) {
    for (const char* name : {launcher.rank, launcher.size, launcher.local_rank[0], launcher.local_rank[1],
                             launcher.local_size[0], launcher.local_size[1]}) {
      if (name != nullptr) names.emplace_back(name);
    }
  }
  for (const auto& [name, alone] : kSignsOfOtherRanks) names.emplace_back(name);
  return names;
}

std::string job_from_environment() {
  const std::optional<std::string> master = pair_of("MASTER_ADDR", "MASTER_PORT");
  // MASTER_PORT is preferred only under RANK. Elsewhere it is merely inherited, and other jobs may share it.
  for (const std::optional<std::string>& job :
       {environment("SHOAL_JOB"), environment("RANK") ? master : std::nullopt, environment("PMIX_NAMESPACE"),
        pair_of("SLURM_JOB_ID", "SLURM_STEP_ID"), pmi_server(), master}) {
    if (job) return *job;
  }
  reject(describe_rank_variables(),
         " make this process one of several ranks, but they cannot find each other; give them all one "
         "SHOAL_JOB, or MASTER_ADDR and MASTER_PORT");
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

int parse_variable(std::string_view name, std::string_view text, int minimum) {
  const std::optional<int> value = parse_number<int>(text);
  require(value && *value >= minimum, "the environment variable ", name, " is \"", text,
          "\"; it must be a whole number of at least ", minimum);
  return *value;
}

}  // namespace shoal
