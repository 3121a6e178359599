#include "shoal/frontends/launch/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>
#include <thread>

#include "shoal/core/log.h"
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

}  // namespace shoal::launch
