#include <unistd.h>

#include <thread>

#include "shoal/core/rank_environment.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/heartbeat.h"
#include "shoal/frontends/launch/launcher.h"
#include "shoal/frontends/launch/local.h"
#include "shoal/frontends/launch/routes.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/frontends/launch/supervisor.h"

namespace shoal::launch {
namespace {

using namespace std::chrono_literals;

std::vector<Command> enter_host(const Job& job, int host) {
  ensure(host < std::ssize(job.hosts), "the job has no host number ", host);
  if (::chdir(job.folder.c_str()) != 0) {
    reject(job.hosts[host].name, " cannot enter \"", job.folder, "\": ", errno_text(),
           "; all hosts need the working folder at the same path");
  }
  set_own_variables(job.variables);
  set_own_variables({{"PWD", job.folder}});
  std::vector<Command> ranks = prepare_ranks(job, host);
  for (Command& rank : ranks) rank.role = Role::AgentRank;
  return ranks;
}

// Agents cannot compare their failures. One that probably repeats another rank's therefore waits, so that
// only the original is printed if it ends the job meanwhile.
Clock::duration report_delay(const Failure& failure, bool has_first_rank) {
  if (failure.lost_peer) return 1500ms;
  return failure.exit_code == kBadInput && !has_first_rank ? 750ms : 0ms;
}

int serve(const Job& job, const std::vector<Command>& ranks, const std::function<bool()>& keep_running) {
  return run_in_supervisor(grace_for_ranks(job), [&] {
    std::optional<Failure> failure = run_and_watch(ranks, keep_running);
    if (!failure) return failure;
    const auto is_cancelled = [&] { return launcher_has_gone() || !keep_running(); };
    const Clock::time_point end =
        failure->time + report_delay(*failure, ranks.front().variables.at("RANK") == "0");
    while (!is_cancelled() && Clock::now() < end) std::this_thread::sleep_for(20ms);
    if (is_cancelled() || failure->exit_code == exit_code_for(stop_signal())) failure->message.clear();
    return failure;
  });
}

int serve_host(int host) {
  HeartbeatReceiver heartbeat;
  const Job job = decode_job(heartbeat.encoded_job());
  return serve(job, enter_host(job, host),
               [&] { return heartbeat.is_alive(std::chrono::seconds(job.link_timeout)); });
}

int serve_rank() {
  const pid_t mpi_launcher = ::getppid();
  record_relayed_stops();
  const Job job = decode_job(environment(kJobVariable).value_or(""));
  // RANK and WORLD_SIZE can only be inherited from the launcher's shell, and would hide MPI's variables.
  for (const char* name : {kJobVariable, "RANK", "WORLD_SIZE"}) ::unsetenv(name);
  const RankInfo given = rank_from_environment().value_or(RankInfo());
  require(given.world_size == count_ranks(job.hosts), "the job has ", count_ranks(job.hosts),
          " ranks, but its starter speaks of ", given.world_size, "; mpirun must be Open MPI's");
  int host = 0;
  while (count_ranks(job.hosts, host + 1) <= given.rank) ++host;
  require(given.rank - count_ranks(job.hosts, host) == given.local_rank &&
              given.local_size == std::ssize(job.hosts[host].slots),
          "rank ", given.rank, " was not placed on ", job.hosts[host].name,
          " as the hostfile says; check --launcher_args, and that no host is listed under two names");
  const int code = serve(job, {enter_host(job, host)[given.local_rank]},
                         [&] { return parent_of(launcher_id()) == mpi_launcher; });
  // srun stops the other ranks when one fails and returns the highest exit code, which should be the code of
  // the rank that failed first.
  return code == exit_code_for(stop_signal()) && !stop_state().relayed ? 1 : code;
}

}  // namespace

int run_agent(std::optional<int> host) {
  const int code = host ? serve_host(*host) : serve_rank();
  return code < kFirstRemoteLauncherCode ? code : 1;
}

}  // namespace shoal::launch
