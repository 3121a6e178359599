#include "shoal/frontends/launch/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <set>
#include <thread>
#include <tuple>

#include "shoal/core/log.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/heartbeat.h"
#include "shoal/frontends/launch/process.h"
#include "shoal/frontends/launch/signals.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

using namespace std::chrono_literals;

pid_t launcher = 0;

std::set<pid_t> own_children() {
  std::set<pid_t> children;
  // Usually there are none, and waitid says so faster than a scan of /proc.
  if (siginfo_t info; ::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return children;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const std::optional<pid_t> process = whole_number(entry.path().filename().string());
    if (process && parent_of(*process) == ::getpid()) children.insert(*process);
  }
  return children;
}

// When a child ends, its children are reparented to this process and handled in the next iteration. Only this
// process can reap them, so no id can be reused between finding and signalling it.
void end_descendants(std::chrono::milliseconds grace, std::set<pid_t> spared = {}) {
  const Clock::time_point deadline = Clock::now() + grace;
  std::set<pid_t> asked;
  for (;; std::this_thread::sleep_for(10ms)) {
    std::set<pid_t> children = own_children();
    std::erase_if(children, [&](pid_t child) { return spared.contains(child); });
    if (children.empty()) return;
    for (const pid_t child : children) {
      if (::waitpid(child, nullptr, WNOHANG) == child) continue;
      if (Clock::now() < deadline) {
        if (asked.insert(child).second) ::kill(child, SIGTERM);
      } else if (::kill(child, SIGKILL) != 0) {
        spared.insert(child);  // It now belongs to another user.
      }
    }
  }
}

int supervise(std::chrono::milliseconds grace, const std::function<std::optional<Failure>()>& job) {
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  ::prctl(PR_SET_NAME, "keeper");  // Another name lets it survive `pkill shoal` and clean up.
  for (const int signal : stop_signals()) std::signal(signal, SIG_IGN);
  std::optional<Failure> failure;
  try {
    failure = job();
  } catch (const std::exception& error) {
    failure = failure_from(error);
  }
  end_descendants(grace);
  if (!failure) return 0;
  // The error is printed last. SIGTTOU is ignored because this process is in a background process group.
  std::signal(SIGTTOU, SIG_IGN);
  if (!failure->message.empty()) log_line(concat("error: ", failure->message));
  return failure->exit_code;
}

using namespace std::chrono_literals;

constexpr auto kPollInterval = 50ms;

// After a failure, the other ranks have this long to notice it and clean up before they are ended.
constexpr auto kTimeToExit = 1s;

// A failing rank leaves its group while it unwinds, so others can report its loss well before its own error.
constexpr auto kTimeToReport = 3s;

class Child {
 public:
  explicit Child(Command command) : command_(std::move(command)) {
    command_.variables.insert(report_.variable());
    if (command_.role == Role::Ssh) heartbeat_.emplace(command_.encoded_job);
    id_ = start_process(command_, report_.descriptor(), heartbeat_ ? heartbeat_->child_end() : -1);
  }

  void record_exit(pid_t process, int status) {
    if (has_ended() || process != id_) return;
    status_ = status;
    failure_ = report_.read();
    if (!failure_ && !exited_on_request()) failure_ = failure_from_status(status);
  }

  // A report counts even while the rank is running, because the rank may hang as it exits.
  void poll() {
    if (has_ended()) return;
    failure_ = report_.read();
    if (const int64_t bytes = resident_bytes(id_); bytes > 0) resident_bytes_ = bytes;
    if (heartbeat_) heartbeat_->beat();
  }

  void ask_to_stop() const {
    if (has_ended() || (command_.role == Role::Rank && stop_state().from_terminal)) return;
    if (heartbeat_) {
      heartbeat_->send_signal(stop_signal());
    } else {
      ::kill(id_, command_.role == Role::MpiLauncher ? kRelayedStop : stop_signal());
    }
  }

  bool has_ended() const { return status_.has_value(); }
  const std::optional<Failure>& failure() const { return failure_; }

  // Returns whether it exited after a stop request, with the exit code that names that signal.
  bool exited_on_request() const {
    const int passed_on = command_.role == Role::MpiLauncher ? SIGTERM : stop_signal();
    return stop_signal() != 0 && status_ && WIFEXITED(*status_) &&
           WEXITSTATUS(*status_) == exit_code_for(passed_on);
  }

  // Returns how long the others may go on after this child fails. An agent has already waited for its ranks.
  Clock::duration time_for_others() const {
    if (command_.role == Role::Ssh) return 0s;
    return failure_->lost_peer ? kTimeToReport : kTimeToExit;
  }

 private:
  std::optional<Failure> failure_from_status(int status) const {
    if (status == 0) return std::nullopt;
    const std::string hint = command_.log.empty() ? "" : concat("; its output is in ", command_.log);
    if (WIFEXITED(status)) {
      const int code = WEXITSTATUS(status);
      if ((command_.role == Role::Ssh || command_.role == Role::MpiLauncher) &&
          code >= kFirstRemoteLauncherCode) {
        return Failure{
            concat(command_.name, " could not connect or lost its connection; see its message above")};
      }
      return Failure{concat(command_.name, " exited with code ", code, hint), code};
    }
    const int signal = WTERMSIG(status);
    std::string message = concat(command_.name, " was killed by ", signal_name(signal));
    if (signal == SIGKILL) {
      message += concat(" while using ", format_bytes(resident_bytes_),
                        "; the usual cause is that the machine or container ran out of memory");
    }
    return Failure{message + hint, signal == stop_signal() ? exit_code_for(signal) : 1};
  }

  Command command_;
  ReportFile report_;
  std::optional<HeartbeatSender> heartbeat_;
  pid_t id_ = 0;
  std::optional<int> status_;  // As waitpid gives it.
  std::optional<Failure> failure_;
  int64_t resident_bytes_ = 0;
};

// Adopted orphans are reaped here too.
void poll_all(std::deque<Child>& children) {
  int status = 0;
  for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    for (Child& child : children) child.record_exit(ended, status);
  }
  for (Child& child : children) child.poll();
}

// Returns the earliest failure, preferring any that is not merely a lost peer.
const Child* first_to_fail(const std::deque<Child>& children) {
  const auto order = [](const Child& child) {
    return std::tie(child.failure()->lost_peer, child.failure()->time);
  };
  const Child* first = nullptr;
  for (const Child& child : children) {
    if (child.failure() && (first == nullptr || order(child) < order(*first))) first = &child;
  }
  return first;
}

}  // namespace

int run_in_supervisor(std::chrono::milliseconds grace, const std::function<std::optional<Failure>()>& job) {
  share_stop_signals();
  record_stop_signals(OnRepeat::Record);
  // If SIGCHLD was inherited as ignored, the kernel would discard the children's statuses.
  std::signal(SIGCHLD, SIG_DFL);
  // A shell that exec'd this program may have left children, such as a `tee`, which must not be killed.
  const std::set<pid_t> inherited_children = own_children();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  launcher = ::getpid();
  const pid_t supervisor = ::fork();
  if (supervisor < 0) fail("cannot start a process: ", errno_text());
  if (supervisor == 0) ::_exit(supervise(grace, job));

  int status = 0;
  while (::waitpid(supervisor, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  end_descendants(grace, inherited_children);
  fail("the process that watched the ranks was killed by ", signal_name(WTERMSIG(status)));
}

pid_t launcher_id() { return launcher; }

bool launcher_has_gone() { return ::getppid() != launcher; }

std::optional<Failure> run_and_watch(const std::vector<Command>& commands,
                                     const std::function<bool()>& keep_running) {
  std::deque<Child> children(commands.begin(), commands.end());
  // The ranks stay in the launcher's process group. The supervisor leaves it, to survive a SIGKILL of the
  // group.
  ::setpgid(0, 0);
  for (bool asked_to_stop = false;; std::this_thread::sleep_for(kPollInterval)) {
    if (launcher_has_gone() || !keep_running()) return Failure();
    if (stop_state().repeated) {
      return Failure{"interrupted twice, so the ranks were killed", exit_code_for(stop_signal())};
    }
    if (stop_signal() != 0 && !std::exchange(asked_to_stop, true)) {
      for (const Child& child : children) child.ask_to_stop();
    }
    poll_all(children);
    const bool all_ended = std::all_of(children.begin(), children.end(), std::mem_fn(&Child::has_ended));
    if (const Child* failed = first_to_fail(children)) {
      if (all_ended || Clock::now() > failed->failure()->time + failed->time_for_others()) {
        return failed->failure();
      }
    } else if (all_ended) {
      if (std::none_of(children.begin(), children.end(), std::mem_fn(&Child::exited_on_request))) {
        return std::nullopt;
      }
      return Failure{.exit_code = exit_code_for(stop_signal())};
    }
  }
}

}  // namespace shoal::launch
