#include "shoal/launch/local.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <thread>
#include <tuple>

#include "shoal/base/error.h"
#include "shoal/base/log.h"
#include "shoal/base/strings.h"
#include "shoal/launch/process.h"
#include "shoal/launch/report.h"
#include "shoal/launch/signals.h"

namespace shoal::launch {
namespace {

using namespace std::chrono_literals;

// Far beyond any host, but a slip of the finger does not fill the process table.
constexpr int kMaxRanks = 1024;

constexpr auto kPollInterval = 50ms;

// After a failure, the other ranks have this long to notice it and clean up before they are killed.
constexpr auto kTimeToEnd = 1s;

// A failing rank leaves its group as it unwinds, so the others can report that well before it says why.
constexpr auto kTimeToExplain = 3s;

std::string signal_name(int signal) { return concat("signal ", signal, " (", ::strsignal(signal), ")"); }

class Rank {
 public:
  Rank(int index, int count, const std::string& job, const std::vector<std::string>& argv)
      : index_(index),
        process_({.program = fs::read_symlink("/proc/self/exe"),
                  .arguments = argv,
                  .variables = {concat("RANK=", index), concat("LOCAL_RANK=", index),
                                concat("WORLD_SIZE=", count), concat("LOCAL_WORLD_SIZE=", count),
                                concat("SHOAL_JOB=", job), report_.environment_entry()},
                  .inherited_descriptor = report_.descriptor()}) {}

  // A report counts even while the rank runs: it may be stuck on its way out.
  void poll() {
    if (has_ended()) return;
    process_.poll();
    failure_ = report_.read();
    if (!failure_ && has_ended() && !has_obeyed_stop()) failure_ = failure_from(*process_.status());
  }

  void signal(int number) const { process_.signal(number); }
  bool has_ended() const { return process_.status().has_value(); }
  const std::optional<Failure>& failure() const { return failure_; }

  // Asked to stop, it did so and said which signal was the reason, as programs do.
  bool has_obeyed_stop() const {
    const std::optional<int> status = process_.status();
    return stop_signal() != 0 && status && WIFEXITED(*status) &&
           WEXITSTATUS(*status) == exit_code_for(stop_signal());
  }

 private:
  std::optional<Failure> failure_from(int status) const {
    if (WIFEXITED(status)) {
      const int code = WEXITSTATUS(status);
      if (code == 0) return std::nullopt;
      return Failure{concat("rank ", index_, " exited with code ", code), code};
    }
    const int signal = WTERMSIG(status);
    std::string message = concat("rank ", index_, " was killed by ", signal_name(signal));
    if (signal == SIGKILL) {
      message += concat(" while using ", format_bytes(process_.last_resident_bytes()),
                        "; the usual cause is that the machine or container ran out of memory");
    }
    return Failure{message, signal == stop_signal() ? exit_code_for(signal) : 1};
  }

  int index_;
  ReportFile report_;
  Process process_;
  std::optional<Failure> failure_;
};

// The earliest failure, and a lost peer only if there is no other.
std::optional<Failure> first_failure(const std::deque<Rank>& ranks) {
  std::optional<Failure> first;
  for (const Rank& rank : ranks) {
    const std::optional<Failure>& next = rank.failure();
    if (next && (!first || std::tie(next->lost_peer, next->time) < std::tie(first->lost_peer, first->time))) {
      first = next;
    }
  }
  return first;
}

// Returns when all ranks have ended, or when those that are left should be killed.
std::optional<Failure> watch(std::deque<Rank>& ranks) {
  bool asked_to_stop = false;
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    if (stop_signal_repeated()) {
      return Failure{"interrupted twice, so the ranks were killed", exit_code_for(stop_signal())};
    }
    if (stop_signal() != 0 && !asked_to_stop) {
      asked_to_stop = true;
      for (const Rank& rank : ranks) rank.signal(stop_signal());
    }
    for (Rank& rank : ranks) rank.poll();
    std::optional<Failure> failure = first_failure(ranks);
    if (std::all_of(ranks.begin(), ranks.end(), std::mem_fn(&Rank::has_ended))) return failure;
    if (failure && Clock::now() > failure->time + (failure->lost_peer ? kTimeToExplain : kTimeToEnd)) {
      return failure;
    }
  }
}

}  // namespace

int run_local_ranks(int count, const std::vector<std::string>& argv) {
  require(count >= 1 && count <= kMaxRanks, "cannot start ", count, " ranks; choose from 1 to ", kMaxRanks);
  note_stop_signals(OnRepeat::Note);
  // Process ids repeat between containers that share a network namespace, and with it the sockets' names.
  const std::string job = concat(::getpid(), "-", std::hex, std::random_device()());
  std::deque<Rank> ranks;
  for (int index = 0; index < count; ++index) ranks.emplace_back(index, count, job, argv);

  const std::optional<Failure> failure = watch(ranks);
  if (!failure) {
    const bool stopped = std::any_of(ranks.begin(), ranks.end(), std::mem_fn(&Rank::has_obeyed_stop));
    return stopped ? exit_code_for(stop_signal()) : 0;
  }
  // All are killed at once, and waited for, so that the error is the last thing printed.
  for (const Rank& rank : ranks) rank.signal(SIGKILL);
  ranks.clear();
  log_line(concat("error: ", failure->message));
  return failure->exit_code;
}

}  // namespace shoal::launch
