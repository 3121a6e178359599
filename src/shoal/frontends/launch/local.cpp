#include "shoal/frontends/launch/local.h"

#include <unistd.h>

#include <random>

#include "shoal/core/strings.h"
#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/supervisor.h"

namespace shoal::launch {

// A process id alone is not unique among containers that share a network namespace, and so socket names.
std::string new_job_name() { return concat(::getpid(), "-", std::hex, std::random_device()()); }

bool binds_own_ranks() {
  const std::string choice = environment("SHOAL_BIND").value_or("on");
  const std::string word = to_lower(choice);
  require(word == "on" || word == "off", "SHOAL_BIND is \"", choice, "\"; use on or off");
  return word == "on";
}

std::vector<Command> prepare_ranks(const Job& job, int host) {
  if (!job.log_prefix.empty()) {
    const fs::path folder = fs::path(job.log_prefix).parent_path();
    std::error_code error;
    fs::create_directories(folder, error);
    require(!error, "cannot create ", folder, " for the ranks' logs: ", error.message());
  }
  return rank_commands(job, host, own_variables(), job.bind ? std::optional(read_machine()) : std::nullopt);
}

// Shoal's ranks get no grace, because they take SIGTERM as a request to save, which a broken job cannot do.
std::chrono::milliseconds grace_for_ranks(const Job& job) {
  return std::chrono::seconds(job.is_native ? 0 : 1);
}

int run_local_ranks(int count, const std::vector<std::string>& argv) {
  const Job job{.name = new_job_name(),
                .hosts = {host_with_slots("localhost", count)},
                .program = {own_program()},
                .arguments = {argv.begin() + 1, argv.end()},
                .is_native = true,
                .bind = binds_own_ranks()};
  const std::vector<Command> ranks = prepare_ranks(job, 0);
  return run_in_supervisor(grace_for_ranks(job), [&] { return run_and_watch(ranks); });
}

}  // namespace shoal::launch
